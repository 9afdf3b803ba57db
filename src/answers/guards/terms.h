/* A question with its grammar and politeness taken out: what the guards compare. */
#ifndef UCM_ANSWERS_GUARDS_TERMS_H
#define UCM_ANSWERS_GUARDS_TERMS_H

#include "answers/guards/lexicon.h"

/* What an -ed form does in its sentence. */
enum ucm_voice { UCM_ACTIVE, UCM_PASSIVE, UCM_MODIFIER };

struct ucm_term {
    uint64_t key;                /* the same for synonyms */
    const struct ucm_word *word; /* its first */
    uint32_t sense, words;
    enum ucm_role role;
    enum ucm_link link;
    enum ucm_tense tense; /* of the last auxiliary before it */
    enum ucm_voice voice;
    bool starts_phrase;
    bool after_pause, after_be;
    bool after_topic; /* what came first may be its object */
    bool indefinite;
    bool subject;         /* of do, does or did */
    bool floats;          /* its place does not matter */
    bool optional, light; /* the other question may lack it, if near or very near */
    bool stranded;        /* a link with nothing of its own to link to */
};

struct ucm_parsed_question {
    struct ucm_word *words;
    struct ucm_term *terms;
    size_t word_count, term_count;
    unsigned tenses;
    bool english, chinese, foreign;
    bool pairs_lists; /* says "respectively" */
    bool statement;   /* long, with a verb of its own, and asking nothing */
    bool about_words, has_modal, asks_how, asks_way, compares, names_agent;
};

/* Fills in the terms and what they show. `terms` needs room for two a word. */
void ucm_terms_read(struct ucm_parsed_question *question);

#endif
