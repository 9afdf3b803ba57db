#include "answers/guards/near_synonyms.h"

#include <pthread.h>

enum { FEWEST_TERMS = 2, MAX_JOINED = 2, LONGEST_WORD = 16 };

/* Each first word is a near synonym of those after it, but they are not of each other. */
static const char families[] =
    "add insert put,connect pair,create generate,find calculate determine,keep last,get receive,"
    "teach train,spot recognize identify detect,identify recognize,fix patch,"
    "treat relieve,bring pack,show list,see view,run flow,go pass travel,"
    "declare file,book reserve,rent hire,cancel end,collapse fall,space storage,"
    "gift present,pan skillet,boss manager,luggage bag,alarm detector,style format,"
    "link hyperlink,document doc,shop store,purpose role function,"
    "effect impact consequence,amount quantity,idea suggestion,famous known,good suitable,"
    "pain ache,sore painful,their its,";

static struct member {
    uint64_t head, stem;
} members[sizeof families / 4];
static size_t member_count;

static void read_families(void)
{
    uint64_t head = 0;
    for (const char *at = families; *at;) {
        size_t bytes = strcspn(at, " ,");
        struct ucm_word words[LONGEST_WORD];
        ucm_words_read(at, ucm_min(bytes, LONGEST_WORD), words);
        if (head)
            members[member_count++] = (struct member){head, words->stem};
        else
            head = words->stem;
        if (at[bytes] == ',')
            head = 0;
        at += bytes + 1;
    }
}

static bool is_plain_word(const struct ucm_term *term)
{
    return term->words == 1 && term->word->kind == UCM_WORD_LETTERS && !term->word->capital;
}

static bool are_near_synonyms(const struct ucm_term *a, const struct ucm_term *b)
{
    uint64_t ours = a->word->stem, theirs = b->word->stem;
    for (const struct member *member = members; member < members + member_count; member++)
        if ((member->head == ours && member->stem == theirs) ||
            (member->head == theirs && member->stem == ours))
            return true;
    return false;
}

static bool stands_alone(const struct ucm_term *term, const struct ucm_parsed_question *other)
{
    for (size_t i = 0; i < other->term_count; i++)
        if (other->terms[i].word->stem == term->word->stem)
            return false;
    return is_plain_word(term);
}

void ucm_join_near_synonyms(struct ucm_parsed_question *a, struct ucm_parsed_question *b)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_families);
    if (a->term_count < FEWEST_TERMS)
        return;
    size_t joined = 0;
    for (struct ucm_term *ours = a->terms; ours < a->terms + a->term_count; ours++) {
        if (!stands_alone(ours, b))
            continue;
        for (struct ucm_term *theirs = b->terms; theirs < b->terms + b->term_count; theirs++)
            if (joined < MAX_JOINED && are_near_synonyms(ours, theirs) && stands_alone(theirs, a)) {
                ours->key = theirs->key = ours->word->stem ^ theirs->word->stem;
                ours->role = theirs->role = UCM_ROLE_SYNONYM;
                ours->sense = theirs->sense = 0;
                joined++;
                break;
            }
    }
}
