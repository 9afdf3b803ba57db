#include "answers/guards/english.h"

#include <pthread.h>

enum { LONGEST_STEM = 32, MAX_EXCEPTIONS = 512 };

static const char *const clitics[][2] = {
    {"s", UCM_ENGLISH_OWNER}, {"t", "not"},   {"m", "am"},   {"re", "are"},
    {"ve", "have"},           {"ll", "will"}, {"d", "would"}};

/* Each is also taken with a bare t, as people type it in haste. */
static const char *const negated[][2] = {
    {"don", "do"},       {"doesn", "does"},     {"didn", "did"},     {"isn", "is"},
    {"aren", "are"},     {"wasn", "was"},       {"weren", "were"},   {"can", "can"},
    {"canno", "can"},    {"won", "will"},       {"hasn", "has"},     {"haven", "have"},
    {"couldn", "could"}, {"shouldn", "should"}, {"wouldn", "would"}, {"hadn", "had"},
    {"mustn", "must"}};

static const char *const never_owners[] = {"what", "who",  "where", "when", "why",   "how",  "it",
                                           "that", "here", "he",    "she",  "there", "which"};

/* Each verb, then its past forms, except those that are also other words (left, saw, ground). */
static const char irregular_verbs[] =
    "become became,begin began begun,bite bitten,blow blew blown,break broke broken,bring brought,"
    "build built,buy bought,catch caught,choose chose chosen,come came,die died,draw drew drawn,"
    "drink drank,drive drove driven,eat ate eaten,fall fallen,feed fed,fight fought,find found,"
    "fly flew flown,forget forgot forgotten,freeze froze frozen,get got gotten,give gave given,"
    "go went gone,grow grew grown,hear heard,hide hid hidden,hold held,keep kept,know knew known,"
    "lead led,learn learnt,lose lost,make made,mean meant,meet met,pay paid,ride rode ridden,"
    "run ran,say said,see seen,sell sold,send sent,show shown,sing sang sung,sink sank sunk,"
    "sleep slept,speak spoken,spend spent,stand stood,steal stole stolen,swim swam swum,"
    "take took taken,teach taught,tell told,throw threw thrown,wear wore worn,win won,beat beaten,"
    "write wrote written,";

static const char irregular_plurals[] =
    "child children,man men,woman women,foot feet,tooth teeth,mouse mice,knife knives,wife wives,"
    "wolf wolves,shelf shelves,index indices,matrix matrices,go goes,bus buses,virus viruses,";

/* Their ending is no inflection, or makes another word of them. */
static const char uninflected[] =
    "news goods glasses arms means windows pandas rails physics politics economics ethics customs "
    "series species savings earnings shorts woods manners always perhaps sometimes besides lens "
    "canvas diabetes morning evening nothing something anything everything during ceiling wedding "
    "building meeting housing banking parking booking training marketing engineering accounting "
    "fishing clothing painting setting interesting boxing programming advertising networking "
    "hundred sacred wicked naked united ";

static const char *const not_superlatives[] = {"interest", "request", "forest",  "contest",
                                               "protest",  "harvest", "suggest", "invest",
                                               "honest",   "digest",  "arrest",  "manifest"};

static const char *const negative_prefixes[] = {"un", "non", "dis", "in", "im", "il", "ir", "anti"};

static struct exception {
    uint64_t folded, stem;
    enum ucm_word_form form;
} exceptions[MAX_EXCEPTIONS];

bool ucm_english_is_clitic(const char *clitic)
{
    for (size_t i = 0; i < UCM_COUNT(clitics); i++)
        if (strcmp(clitic, clitics[i][0]) == 0)
            return true;
    return false;
}

struct ucm_contraction ucm_english_expand(const char *text, const char *clitic)
{
    size_t length = strlen(text);
    bool bare = !*clitic && length > 3;
    if (*clitic == 't' || (bare && text[length - 1] == 't'))
        for (size_t i = 0; i < UCM_COUNT(negated); i++)
            if (strlen(negated[i][0]) == length - bare &&
                !memcmp(text, negated[i][0], length - bare))
                return (struct ucm_contraction){negated[i][1], "not"};
    if (*clitic == 's' || (bare && text[length - 1] == 's'))
        for (size_t i = 0; i < UCM_COUNT(never_owners); i++)
            if (strlen(never_owners[i]) == length - bare &&
                !memcmp(text, never_owners[i], length - bare))
                return (struct ucm_contraction){never_owners[i], "is"};
    for (size_t i = 0; *clitic && i < UCM_COUNT(clitics); i++)
        if (strcmp(clitic, clitics[i][0]) == 0)
            return (struct ucm_contraction){NULL, clitics[i][1]};
    return (struct ucm_contraction){NULL, NULL};
}

static bool is_vowel(char c)
{
    return c == 'a' || c == 'e' || c == 'i' || c == 'o' || c == 'u' || c == 'y';
}

static bool ends_with(const char *text, size_t length, const char *ending)
{
    size_t bytes = strlen(ending);
    return length > bytes && memcmp(text + length - bytes, ending, bytes) == 0;
}

static size_t count_syllables(const char *text, size_t length)
{
    size_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += is_vowel(text[i]) && (i == 0 || !is_vowel(text[i - 1]));
    return count;
}

/* Whether a final e would make another word of it, as with plan and plane. */
static bool is_short(const char *text, size_t length)
{
    return length >= 2 && count_syllables(text, length) == 1 && !is_vowel(text[length - 1]) &&
           !strchr("wx", text[length - 1]) && is_vowel(text[length - 2]) &&
           (length == 2 || !is_vowel(text[length - 3]));
}

static enum ucm_word_form regular_form(const char *text, size_t length)
{
    if (ends_with(text, length, "ing") && count_syllables(text, length - 3) > 0)
        return UCM_FORM_ING;
    if (ends_with(text, length, "ed") && text[length - 3] != 'e' &&
        count_syllables(text, length - 2) > 0)
        return UCM_FORM_ED;
    if (length > 3 && text[length - 1] == 's' && !strchr("sui", text[length - 2]))
        return UCM_FORM_S;
    return UCM_FORM_PLAIN;
}

static uint64_t regular_stem(const char *text, size_t length, enum ucm_word_form form)
{
    static const size_t ending[] = {[UCM_FORM_S] = 1, [UCM_FORM_ING] = 3, [UCM_FORM_ED] = 2};
    char stem[LONGEST_STEM + 1] = "";
    length = ucm_min(length - ending[form], LONGEST_STEM - 1);
    memcpy(stem, text, length);
    if (form >= UCM_FORM_ING && is_short(stem, length))
        stem[length++] = 'e';
    else if (form >= UCM_FORM_ING && length > 3 && stem[length - 1] == stem[length - 2] &&
             !strchr("szfeo", stem[length - 1]) &&
             (stem[length - 1] != 'l' || count_syllables(stem, length) > 1))
        length--;
    if (length > 3 && stem[length - 1] == 'e' && !is_short(stem, length - 1))
        length--;
    if (length > 2 && stem[length - 1] == 'y')
        stem[length - 1] = 'i';
    if (ends_with(stem, length, "ll") && count_syllables(stem, length) > 1)
        length--;
    stem[length] = '\0';
    return ucm_hash_ascii(stem);
}

static struct exception *exception_for(uint64_t folded)
{
    size_t slot = folded % MAX_EXCEPTIONS;
    while (exceptions[slot].folded && exceptions[slot].folded != folded)
        slot = (slot + 1) % MAX_EXCEPTIONS;
    return &exceptions[slot];
}

static void add_exceptions(const char *list, enum ucm_word_form form)
{
    uint64_t stem = 0;
    for (size_t length; *list; list += length + 1) {
        char text[LONGEST_STEM] = "";
        length = strcspn(list, " ,");
        memcpy(text, list, length);
        uint64_t folded = ucm_hash_ascii(text);
        if (form == UCM_FORM_PLAIN)
            *exception_for(folded) = (struct exception){folded, folded, form};
        else if (stem)
            *exception_for(folded) = (struct exception){folded, stem, form};
        else
            stem = regular_stem(text, length, UCM_FORM_PLAIN);
        if (list[length] == ',')
            stem = 0;
    }
}

static void index_exceptions(void)
{
    add_exceptions(irregular_verbs, UCM_FORM_ED);
    add_exceptions(irregular_plurals, UCM_FORM_S);
    add_exceptions(uninflected, UCM_FORM_PLAIN);
}

void ucm_english_inflection(const char *text, struct ucm_word *word)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    size_t length = strlen(text);
    if (length == 0)
        return;
    pthread_once(&once, index_exceptions);
    const struct exception *exception = exception_for(word->folded);
    word->form = exception->folded ? exception->form : regular_form(text, length);
    word->stem = exception->folded ? exception->stem : regular_stem(text, length, word->form);
    word->superlative = ends_with(text, length, "est") && length > 5 &&
                        !ucm_word_is_among(word, not_superlatives, UCM_COUNT(not_superlatives));
    for (size_t i = 0; i < UCM_COUNT(negative_prefixes) && !exception->folded; i++) {
        size_t prefix = strlen(negative_prefixes[i]);
        if (length > prefix + 2 && memcmp(text, negative_prefixes[i], prefix) == 0)
            word->unprefixed = regular_stem(text + prefix, length - prefix, word->form);
    }
}
