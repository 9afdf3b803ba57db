/* English function words and the frames of questions. */
#include "answers/guards/lexicon.h"

const struct ucm_lexicon_row ucm_english_grammar[] = {
    {UCM_ROLE_FILLER, UCM_OPENING, 0,
     "hi/hello/hey there?, ok/okay/so, excuse me, quick question, tell me about?, "
     "explain to? me?, describe, teach me about?, let me know, do you know, "
     "i want/need to know/understand, i would like/love to know/understand, i wonder, "
     "i am/was wondering, i am curious about?, show/give me, list, go over/through, find the, "
     "i do not know/understand, i am not sure, i have a question, i would like to ask, "
     "may/can i ask, do you happen to know, would you mind explaining, talk about, "
     "give me? some? information on/about, what do you know about, what can you tell me about, "
     "list/name/state the, help me understand, any idea, calculate/compute/evaluate, work out, "
     "give me? an explanation/overview of"},
    {UCM_ROLE_FILLER, UCM_ANYWHERE, 0,
     "please/pls/kindly, exactly, actually, really, basically, the word/term, the concept of, "
     "is it that"},
    {UCM_ROLE_FILLER, UCM_CLOSING, 0,
     "thanks, thank you, thanks in advance, located, situated, equal/equals, =, "
     "how do/can i do that/this/it/so, for me please, by any chance"},
    {UCM_ROLE_REQUEST, UCM_OPENING, 0, "can/could/would/will you please?"},
    {UCM_ROLE_CONVERT, UCM_OPENING, 0, "convert"},
    {UCM_ROLE_SYNONYM, UCM_OPENING, 0,
     ":offer up, give/tell/show me a/an/some, can/could i get/have a/an, i need/want a/an, "
     "i would like a/an, i would like to hear a/an, share a/an, i am looking for, "
     "~write/compose/draft/create/generate me?, ~recommend/suggest me? a/some? good?; summarize, "
     "summarise, sum up, give/write/provide me? a summary of"},
    {UCM_ROLE_DEFINITE, UCM_ANYWHERE, 0, "the"},
    {UCM_ROLE_INDEFINITE, UCM_ANYWHERE, 0, "a/an"},
    {UCM_ROLE_WHAT, UCM_ANYWHERE, 0, "what/which, which one"},
    {UCM_ROLE_WHAT, UCM_OPENING, 0, "what are some good?, what are some of"},

    {UCM_ROLE_ASK_HOW, UCM_ANYWHERE, 0,
     "how, how to, how do/can/should/would/could/might/may i/we, how does/can/would/should one, "
     "how i can/should/do, how do/can/should/would i go about, way/ways/method/steps to, "
     "way/ways/method/methods/steps/process/procedure/instructions/tips for, "
     "any? tips/advice/instructions on? how to, any tips for/on, what do i need/have to do to, "
     "what can/should i do to, what steps do/should i take/follow to, "
     "the process/procedure/technique to, in what way, most effective/efficient way to, "
     "is there a/any way to, what can be done to, what does it take to, guide to/on/for, "
     "instructions to, tips to/on, advice on/for; where, where to, where can/do/could i find, "
     "where is the location of, the location of, in? what/which place/places, "
     "~in what/which city, ~in what/which country, ~in what/which state; when, "
     "~in? what/which year, ~at? what time, ~on? what/which date, ~on? what/which day; "
     "what to do, what to do if, what do/should/can i/you do if?; how many, the number of; "
     "how much; how often, how frequently; how long, how much time, for how long, "
     "how long does/will it take to/for, how much time does it take to/for, "
     "how long it takes to/for, how long to"},
    {UCM_ROLE_ASK_HOW, UCM_OPENING, 0,
     ":how, i want/need to, i would like to, i am trying to, help me to?, i need help with?, "
     "walk/guide me through, give me? some? tips/advice/instructions on/for, teach me to"},
    {UCM_ROLE_ANYONE, UCM_ANYWHERE, 0, ":how, how do/can/would/should you, how do you go about"},

    {UCM_ROLE_PERSON, UCM_ANYWHERE, 0,
     "how do you feel; how do you work; how do you know; how do you think; how do you like"},
    {UCM_ROLE_ASK, UCM_ANYWHERE, 0,
     "why, how come, for what reason, what is the reason why/that/for/behind?, "
     "what makes/causes, what is making/causing, cause/causes of, reasons for/why"},
    {UCM_ROLE_ASK, UCM_ANYWHERE, UCM_PAST, ":why, what caused, what led to"},
    {UCM_ROLE_MILD, UCM_CLOSING, 0,
     "happen, happens, occur/occurs, take/takes place; exist/exists"},
    {UCM_ROLE_ASK, UCM_OPENING, 0,
     ":whether, tell me if/whether, do you know if/whether, i wonder if/whether, "
     "is it true that, i want to know if/whether, i would like to know if/whether"},
    {UCM_ROLE_ASK_WHO, UCM_ANYWHERE, 0,
     "who, whom, who is the current, what/which person, ~what/which artist/painter, "
     "~what/which author/writer, ~what/which scientist, ~what/which inventor, ~what/which team, "
     "~what/which actor, ~what/which singer, ~what/which company, ~what/which composer, "
     "~what/which director"},
    {UCM_ROLE_ASK_WHO, UCM_ANYWHERE, UCM_PAST,
     ":who, who was it that/who, who was the person that/who"},
    {UCM_ROLE_MEASURE, UCM_ANYWHERE, 0,
     "height, how tall/high; age, how old; depth, how deep; width, how wide; "
     "size, how big/large; speed, how fast/quickly; distance, how far away?; "
     "weight, how heavy, weigh/weighs; population, how many people live in; "
     "price, cost/costs, how much is/are"},
    {UCM_ROLE_COMPARISON, UCM_ANYWHERE, 0,
     "difference, differences, distinction; compare, comparison"},
    {UCM_ROLE_COMPARISON, UCM_CLOSING, 0, ":difference, differ, different"},
    {UCM_ROLE_COMPARISON, UCM_ANYWHERE, UCM_LINK_AND, ":difference, differ/differs/different from"},
    {UCM_ROLE_MENTION, UCM_ANYWHERE, 0,
     "mean, means, meaning; spell, spelled, spelt, spelling; "
     "pronounce, pronounced, pronunciation; rhyme, rhymes; synonym, synonyms, another word; "
     "antonym, antonyms, opposite; plural, plural form; singular; tense; letters; syllables; "
     "anagram; etymology"},
    {UCM_ROLE_MENTION, UCM_OPENING, 0,
     ":mean, define, what is the definition of, definition of, give me? a/the definition of, "
     "what is meant by"},
    {UCM_ROLE_MENTION, UCM_CLOSING, 0, "mean, means"},
    {UCM_ROLE_TEXT_TASK, UCM_ANYWHERE, 0,
     "translate; say; proofread; rewrite, rephrase, reword, paraphrase; grammar; grammatical; "
     "grammatically; repeat; sentence"},

    {UCM_ROLE_BE, UCM_ANYWHERE, UCM_PRESENT, "is/are/am, is/are there, there is/are"},
    {UCM_ROLE_BE, UCM_ANYWHERE, UCM_PAST, "was/were, was/were there, there was/were"},
    {UCM_ROLE_BE, UCM_ANYWHERE, UCM_TENSELESS, "be/been/being"},
    {UCM_ROLE_DO, UCM_ANYWHERE, UCM_PRESENT, "do, does"},
    {UCM_ROLE_DO, UCM_ANYWHERE, UCM_PAST, ":do, did"},
    {UCM_ROLE_HAVE, UCM_ANYWHERE, UCM_PRESENT, "have, has, contain/contains"},
    {UCM_ROLE_HAVE, UCM_ANYWHERE, UCM_PAST, ":have, had"},
    {UCM_ROLE_WILL, UCM_ANYWHERE, UCM_FUTURE, "will, going to be"},
    {UCM_ROLE_MODAL, UCM_ANYWHERE, 0,
     "can, could, able to, ~is it possible to/for, ~is it ok/okay/alright to/for, "
     "~is it safe to/for, ^safe to, ~allowed to; should, what to, ought to, supposed to, "
     "~need/needs to; must, have/has to; would"},
    {UCM_ROLE_NEGATION, UCM_ANYWHERE, 0,
     "not; no; never; without; non; none; nor; neither; nothing; nobody; cannot; except; unless"},
    {UCM_ROLE_SPEAKER, UCM_ANYWHERE, 0, "i, me; my; we, us; our"},
    {UCM_ROLE_PERSON, UCM_ANYWHERE, 0,
     "you, you guys; your; yours; mine; myself; yourself; he, him; his; she; her; they, them; "
     "their"},

    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_AND, "and, &, as well as"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_OR, "or; vs, versus"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_OF, "of"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_BETWEEN, "between"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_ABOUT, "about, regarding, concerning"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_IN, "in, make/makes up, go into"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_ON, "on, upon"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_AT, "at"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_FOR, "for"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_TO, "to, into, onto, in order to"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_FROM, "from"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_WITH, "with, by? using"},
    {UCM_ROLE_LINK, UCM_ANYWHERE, UCM_LINK_BY, "by"},
    {UCM_ROLE_PREPOSITION, UCM_ANYWHERE, 0,
     "if, whether; before, prior to; after, ~following; during; while, whilst; until, till; "
     "since; because; because of, due to, owing to; although, though; "
     "under, below, beneath, underneath; over; above; near, close to; through; via; against; "
     "than; among, amongst; toward, towards; inside, within; outside; instead of, rather than; "
     "according to; per"},

    {UCM_ROLE_ADVERB, UCM_ANYWHERE, 0,
     "today; tomorrow; yesterday; tonight; quickly, fast, quick, rapidly; "
     "faster, quicker, more quickly; safely; slowly; daily, per/each/every day; "
     "weekly, per/each/every week; monthly, per/each/every month; "
     "yearly, annually, per/each/every year; automatically; manually; permanently; briefly; "
     "naturally; online; again; also; still; later; originally, initially; recently; "
     "formerly, previously"},
    {UCM_ROLE_ADVERB, UCM_CLOSING, 0, ":daily, a day; :weekly, a week"},
    {UCM_ROLE_MILD_ADVERB, UCM_ANYWHERE, 0,
     "usually, typically, normally, generally, in general, on average; "
     "in the world, on earth, worldwide, world's; now, currently, right now, at present, "
     "presently, at the moment; properly, correctly; effectively; approximately, roughly; "
     "in total, altogether"},
    {UCM_ROLE_MILD, UCM_ANYWHERE, 0, "considered; so; just"},
    {UCM_ROLE_VAGUE, UCM_ANYWHERE, 0, "main; common, typical, usual"},
    {0},
};
