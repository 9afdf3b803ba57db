#include "answers/guards/lexicon.h"

#include <pthread.h>

enum { SLOTS = 1 << 14, LONGEST_CHOICE = 40 };

/* A node of a trie whose paths are hashed. One with no row only leads to longer phrases. */
static struct node {
    uint64_t path, key;
    const struct ucm_lexicon_row *row;
    uint32_t sense;
} nodes[SLOTS];

struct meaning {
    const struct ucm_lexicon_row *row;
    uint64_t key;
    uint32_t sense;
};

static struct node *node_for(uint64_t path)
{
    size_t slot = path % SLOTS;
    while (nodes[slot].path && nodes[slot].path != path)
        slot = (slot + 1) % SLOTS;
    return &nodes[slot];
}

static uint64_t root(enum ucm_fit fit)
{
    return ucm_hash_add(UCM_HASH_START, fit);
}

static uint64_t step(uint64_t path, const struct ucm_word *word, enum ucm_fit fit)
{
    return ucm_hash_add(path, fit == UCM_INFLECTED ? word->stem : word->folded);
}

static uint64_t add_choice(uint64_t path, const char *choice, size_t bytes, enum ucm_fit fit)
{
    struct ucm_word words[LONGEST_CHOICE];
    size_t count = ucm_words_read(choice, ucm_min(bytes, LONGEST_CHOICE), words);
    for (size_t i = 0; i < count; i++) {
        path = step(path, &words[i], fit);
        node_for(path)->path = path;
    }
    return path;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as a phrase has slots */
static void add_slots(uint64_t path, const char *slot, const struct meaning *meaning)
{
    slot += strspn(slot, " ");
    size_t bytes = strcspn(slot, " ,;");
    if (bytes == 0) {
        *node_for(path) = (struct node){path, meaning->key, meaning->row, meaning->sense};
        return;
    }
    if (slot[bytes - 1] == '?')
        add_slots(path, slot + bytes, meaning);
    for (const char *choice = slot; choice < slot + bytes;) {
        size_t length = strcspn(choice, "/? ,;");
        add_slots(add_choice(path, choice, length, meaning->row->fit), slot + bytes, meaning);
        choice += length + 1;
    }
}

static uint64_t group_key(const char *group)
{
    struct ucm_word words[LONGEST_CHOICE];
    size_t count = ucm_words_read(group, ucm_min(strcspn(group, ",;"), LONGEST_CHOICE), words);
    uint64_t key = 0;
    for (size_t i = 0; i < count; i++)
        key = i == 0 ? words[i].stem : ucm_hash_add(key, words[i].stem);
    return key;
}

static void add_rows(const struct ucm_lexicon_row *row)
{
    static uint32_t senses;
    for (; row->groups; row++) {
        struct meaning meaning = {.row = row};
        bool starts_group = true;
        for (const char *at = row->groups; *at; at += strspn(at, ",; ")) {
            if (starts_group)
                meaning.key = group_key(at + (*at == ':'));
            senses += *at == '~';
            bool narrow = *at == '~' || *at == '^';
            meaning.sense = narrow ? senses : 0;
            if (*at != ':')
                add_slots(root(row->fit), at + narrow, &meaning);
            at += strcspn(at, ",;");
            starts_group = *at == ';';
        }
    }
}

static void build(void)
{
    add_rows(ucm_english_words);
    add_rows(ucm_english_grammar);
    add_rows(ucm_chinese_words);
}

struct ucm_phrase ucm_lexicon_find(const struct ucm_word *words, size_t count, bool opening)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, build);
    struct ucm_phrase best = {0};
    for (enum ucm_fit fit = UCM_INFLECTED; fit < (opening ? UCM_FITS : UCM_OPENING); fit++) {
        uint64_t path = root(fit);
        for (uint32_t taken = 1; taken <= count; taken++) {
            path = step(path, &words[taken - 1], fit);
            const struct node *node = node_for(path);
            if (!node->path)
                break;
            bool closes = taken == count || words[taken].kind >= UCM_WORD_PAUSE;
            if (node->row && taken >= best.words && (closes || fit != UCM_CLOSING))
                best = (struct ucm_phrase){node->row, node->key, node->sense, taken};
        }
    }
    return best;
}
