#include "answers/guards/words.h"

#include "answers/guards/english.h"

enum { END = 0x200000, BAD_BYTE = 0x110000, LONGEST_ENGLISH_WORD = 30 };

struct cursor {
    const unsigned char *at, *end;
};

struct scanner {
    struct cursor cursor;
    struct ucm_word *words;
    size_t count;
    uint32_t closing_quote; /* 0 outside quotes */
    uint16_t gap;
    bool quote_is_empty, in_sentence;
    bool apostrophes_spent; /* none that could close a quote is left, so do not search again */
};

static bool within(uint32_t c, uint32_t first, uint32_t last)
{
    return c >= first && c <= last;
}

static bool among(uint32_t c, const char *ascii)
{
    return within(c, 1, 0x7f) && strchr(ascii, (int)c);
}

static uint32_t plain_variant(uint32_t c)
{
    static const uint32_t variants[][2] = {
        {0xa0, ' '},   {0x3000, ' '}, {0x2018, '\''}, {0x2019, '\''}, {0x201c, '"'}, {0x201d, '"'},
        {0x300a, '"'}, {0x300b, '"'}, {0x300c, '"'},  {0x300d, '"'},  {0x3001, ','}, {0x2013, '-'},
        {0x2212, '-'}, {0xd7, '*'},   {0xf7, '/'},    {0xbf, ' '},    {0xa1, ' '}};
    if (within(c, 0xff01, 0xff5e))
        return c - 0xfee0;
    for (size_t i = 0; i < UCM_COUNT(variants); i++)
        if (c == variants[i][0])
            return variants[i][1];
    return c;
}

/* A byte that is not UTF-8 gets a code point of its own, so that two such bytes still differ. */
static uint32_t take(struct cursor *cursor)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    if (cursor->at == cursor->end)
        return END;
    uint32_t lead = *cursor->at++;
    if (lead < 0x80)
        return lead;
    size_t more = lead >= 0xf0 ? 3 : lead >= 0xe0 ? 2 : 1;
    if (!within(lead, 0xc2, 0xf4) || more > (size_t)(cursor->end - cursor->at))
        return BAD_BYTE + lead;
    uint32_t c = lead & (0x3fU >> more);
    for (size_t i = 0; i < more; i++) {
        if ((cursor->at[i] & 0xc0) != 0x80)
            return BAD_BYTE + lead;
        c = c << 6 | (cursor->at[i] & 0x3fU);
    }
    if (!within(c, least[more], 0x10ffff))
        return BAD_BYTE + lead;
    cursor->at += more;
    return plain_variant(c);
}

static uint32_t peek(struct cursor cursor, size_t ahead)
{
    while (ahead-- > 0)
        take(&cursor);
    return take(&cursor);
}

static uint32_t lower(uint32_t c)
{
    if (within(c, 'A', 'Z') || within(c, 0xc0, 0xde) || within(c, 0x391, 0x3ab) ||
        within(c, 0x410, 0x42f))
        return c + 0x20;
    if (within(c, 0x100, 0x12f) || within(c, 0x14a, 0x177))
        return c | 1;
    if (within(c, 0x139, 0x148) || within(c, 0x179, 0x17e))
        return c + (c & 1);
    return within(c, 0x400, 0x40f) ? c + 0x50 : c;
}

static bool is_digit(uint32_t c)
{
    return within(c, '0', '9');
}

static bool is_latin(uint32_t c)
{
    return within(c | 0x20, 'a', 'z') || within(c, 0xc0, 0x24f) || within(c, 0x1e00, 0x1eff);
}

static bool is_foreign(uint32_t c)
{
    return within(c, 0x370, 0x1dff) || within(c, 0x3040, 0x31ff) || within(c, 0xa000, 0xd7ff);
}

static bool is_in_word(uint32_t c)
{
    return is_latin(c) || is_digit(c) || c == '_';
}

static struct ucm_word *start_word(struct scanner *scanner, enum ucm_word_kind kind)
{
    struct ucm_word *word = &scanner->words[scanner->count++];
    *word = (struct ucm_word){.spelling = UCM_HASH_START,
                              .folded = UCM_HASH_START,
                              .gap = scanner->gap,
                              .kind = kind,
                              .verbatim = scanner->closing_quote ? UCM_QUOTED : UCM_PROSE,
                              .opens_quote = scanner->quote_is_empty};
    scanner->gap = UCM_GAP_NONE;
    scanner->quote_is_empty = false;
    return word;
}

static void extend(struct ucm_word *word, uint32_t c)
{
    if (word->length++ == 0)
        word->first = lower(c);
    word->spelling = ucm_hash_add(word->spelling, c);
    word->stem = word->folded = ucm_hash_add(word->folded, lower(c));
}

static bool at_thousands(struct cursor cursor)
{
    return take(&cursor) == ',' && is_digit(take(&cursor)) && is_digit(take(&cursor)) &&
           is_digit(take(&cursor)) && !is_digit(take(&cursor));
}

static void read_digits(struct scanner *scanner)
{
    struct cursor *cursor = &scanner->cursor;
    struct ucm_word *word = start_word(scanner, UCM_WORD_DIGITS);
    extend(word, take(cursor));
    for (;;) {
        uint32_t c = peek(*cursor, 0);
        if (at_thousands(*cursor))
            word->spelling = ucm_hash_add(word->spelling, take(cursor));
        else if (is_digit(c) || (among(c, ".,:") && is_digit(peek(*cursor, 1))))
            extend(word, take(cursor));
        else
            break;
    }
    scanner->in_sentence = true;
}

static bool word_goes_on(const struct ucm_word *word, struct cursor cursor)
{
    uint32_t c = take(&cursor), next = take(&cursor);
    if (is_in_word(c) || c == '/')
        return true;
    if (c == '-') /* x-y and e-mail are one word, long-term is two */
        return is_in_word(next) && (word->kind == UCM_WORD_IDENTIFIER || word->length == 1 ||
                                    !is_latin(next) || !is_latin(take(&cursor)));
    if (among(c, "+#"))
        return !is_in_word(next) && word->length <= 2 &&
               (c == '#' || next == '+' || word->length == 2);
    return among(c, ".@") && (is_in_word(next) || next == '/');
}

static void respell(struct ucm_word *word, const char *text)
{
    word->stem = word->folded = ucm_hash_ascii(text);
    word->form = UCM_FORM_PLAIN;
}

/* Takes a clitic such as 's or 'll into `clitic`, or nothing. */
static void take_clitic(struct cursor *cursor, char clitic[static 3])
{
    struct cursor ahead = *cursor;
    char found[3] = "";
    if (take(&ahead) != '\'')
        return;
    for (size_t i = 0; i < 2 && within(lower(peek(ahead, 0)), 'a', 'z'); i++)
        found[i] = (char)lower(take(&ahead));
    if (is_in_word(peek(ahead, 0)) || !ucm_english_is_clitic(found))
        return;
    memcpy(clitic, found, sizeof found);
    *cursor = ahead;
}

static void add_implied(struct scanner *scanner, const char *text)
{
    struct ucm_word *word = start_word(scanner, UCM_WORD_LETTERS);
    respell(word, text);
    word->spelling = word->folded;
    word->length = (uint16_t)strlen(text);
}

static void read_english(struct scanner *scanner, struct ucm_word *word, const char *text)
{
    char clitic[3] = "";
    take_clitic(&scanner->cursor, clitic);
    struct ucm_contraction parts = ucm_english_expand(text, clitic);
    if (parts.first)
        respell(word, parts.first);
    else
        ucm_english_inflection(text, word);
    if (parts.second)
        add_implied(scanner, parts.second);
}

static void read_letters(struct scanner *scanner)
{
    struct ucm_word *word = start_word(scanner, UCM_WORD_LETTERS);
    char text[LONGEST_ENGLISH_WORD + 1] = "";
    uint32_t previous = ' ';
    do {
        uint32_t c = take(&scanner->cursor);
        bool upper = lower(c) != c;
        if (word->length < LONGEST_ENGLISH_WORD)
            text[word->length] = (char)(c < 0x80 ? lower(c) : '?');
        if (among(c, "_./@$~") || (word->length == 0 && !is_latin(c)) ||
            (upper && within(previous, 'a', 'z')))
            word->kind = UCM_WORD_IDENTIFIER;
        word->capital |= upper && (word->length > 0 || scanner->in_sentence);
        extend(word, c);
        previous = c;
    } while (word_goes_on(word, scanner->cursor) ||
             (word->length == 1 && previous == '-' && peek(scanner->cursor, 0) == '-'));
    word->capital &= word->length > 1 || word->first != 'i';
    scanner->in_sentence = true;
    bool plain = word->length <= LONGEST_ENGLISH_WORD && !strchr(text, '?');
    read_english(scanner, word, plain && word->kind == UCM_WORD_LETTERS ? text : "");
    if (!scanner->closing_quote && peek(scanner->cursor, 0) == '-' &&
        is_latin(peek(scanner->cursor, 1)))
        take(&scanner->cursor);
}

static void read_foreign(struct scanner *scanner)
{
    struct ucm_word *word = start_word(scanner, UCM_WORD_FOREIGN);
    do
        extend(word, take(&scanner->cursor));
    while (is_foreign(peek(scanner->cursor, 0)));
}

static void read_sign(struct scanner *scanner)
{
    const struct ucm_word *previous = scanner->count ? &scanner->words[scanner->count - 1] : NULL;
    uint32_t c = take(&scanner->cursor);
    bool after_operand = previous && scanner->gap == UCM_GAP_NONE &&
                         (previous->kind == UCM_WORD_DIGITS || ucm_word_is_sign(previous, ")") ||
                          (previous->kind == UCM_WORD_LETTERS && previous->length == 1) ||
                          (previous->kind == UCM_WORD_SIGN && previous->first == '!'));
    bool is_operator = c == '!' && (after_operand || is_in_word(peek(scanner->cursor, 0)) ||
                                    peek(scanner->cursor, 0) == '=');
    bool is_argument =
        c == '.' && scanner->gap && peek(scanner->cursor, 0) != END &&
        (peek(scanner->cursor, 0) != ' ' || within(peek(scanner->cursor, 1), 'a', 'z'));
    enum ucm_word_kind kind = UCM_WORD_SIGN;
    if (within(c, 0x3400, 0x9fff))
        kind = UCM_WORD_HAN;
    else if (among(c, ",;:"))
        kind = UCM_WORD_PAUSE;
    else if ((among(c, ".?!") || c == 0x3002) && !is_operator && !is_argument)
        kind = UCM_WORD_STOP;
    extend(start_word(scanner, kind), c);
    if (c == '-' && !scanner->closing_quote && peek(scanner->cursor, 0) == '-' &&
        peek(scanner->cursor, 1) == ' ' && scanner->words[scanner->count - 1].gap)
        take(&scanner->cursor); /* a dash */
    scanner->in_sentence = kind != UCM_WORD_STOP;
}

static bool has_closing_apostrophe(struct scanner *scanner)
{
    struct cursor cursor = scanner->cursor;
    take(&cursor);
    for (uint32_t c; !scanner->apostrophes_spent && (c = take(&cursor)) != END;)
        if (c == '\'' && !is_in_word(peek(cursor, 0)))
            return true;
    scanner->apostrophes_spent = true;
    return false;
}

/* False if no quotation mark is next. `` and '' each count as one. */
static bool read_quote(struct scanner *scanner, bool starts_word)
{
    struct cursor ahead = scanner->cursor;
    uint32_t mark = take(&ahead);
    if (!among(mark, "\"'`"))
        return false;
    size_t run = 1;
    for (; mark != '"' && run < 3 && peek(ahead, 0) == mark; run++)
        take(&ahead);
    mark = run == 2 ? '"' : mark;
    if (scanner->closing_quote ? mark != scanner->closing_quote
                               : mark == '\'' && !(starts_word && has_closing_apostrophe(scanner)))
        return false;
    if (scanner->quote_is_empty)
        extend(start_word(scanner, UCM_WORD_SIGN), scanner->gap ? ' ' : '"');
    scanner->closing_quote = scanner->closing_quote ? 0 : mark;
    scanner->quote_is_empty = scanner->closing_quote != 0;
    scanner->cursor = ahead;
    return true;
}

/* False unless an apostrophe that stands apart from its word marks an owner: users', Ann 's. */
static bool read_owner(struct scanner *scanner)
{
    const unsigned char *at = scanner->cursor.at;
    if (scanner->count == 0 || peek(scanner->cursor, 0) != '\'' || scanner->closing_quote == '\'')
        return false;
    bool after_s = at[-1] == 's' && peek(scanner->cursor, 1) == ' ';
    bool before_s = peek(scanner->cursor, 1) == 's' && peek(scanner->cursor, 2) == ' ';
    if (!after_s && !before_s)
        return false;
    take(&scanner->cursor);
    take(&scanner->cursor);
    add_implied(scanner, UCM_ENGLISH_OWNER);
    scanner->gap = UCM_GAP_SPACE;
    return true;
}

static void read_space(struct scanner *scanner)
{
    uint32_t c = take(&scanner->cursor);
    if (c == '\n' && scanner->count > 0)
        scanner->gap = UCM_GAP_LINE;
    else
        scanner->gap = scanner->gap >= UCM_GAP_LINE ? (uint16_t)(scanner->gap + 1) : UCM_GAP_SPACE;
}

static void read_next(struct scanner *scanner)
{
    uint32_t c = peek(scanner->cursor, 0), next = peek(scanner->cursor, 1);
    bool starts_word = scanner->count == 0 || scanner->gap != UCM_GAP_NONE ||
                       scanner->quote_is_empty ||
                       scanner->words[scanner->count - 1].kind == UCM_WORD_HAN;
    bool has_sigil = (among(c, "-/.$@~") && is_latin(next)) || (among(c, ".~") && next == '/') ||
                     (c == '.' && next == '.' && peek(scanner->cursor, 2) == '/') ||
                     (c == '-' && next == '-' && is_latin(peek(scanner->cursor, 2)));
    if (c == ' ' || within(c, '\t', '\r'))
        read_space(scanner);
    else if (is_digit(c) || (c == '.' && is_digit(next)))
        read_digits(scanner);
    else if (is_in_word(c) || (starts_word && has_sigil))
        read_letters(scanner);
    else if (is_foreign(c))
        read_foreign(scanner);
    else if (!read_owner(scanner) && !read_quote(scanner, starts_word))
        read_sign(scanner);
}

/* A dot that stands alone after a command is an argument. */
static bool is_final_punctuation(const struct ucm_word *words, size_t last)
{
    if (words[last].kind < UCM_WORD_PAUSE || words[last].verbatim)
        return false;
    return !(last > 0 && words[last].first == '.' && words[last].gap &&
             words[last - 1].kind == UCM_WORD_IDENTIFIER && words[last - 1].first == '-');
}

size_t ucm_words_read(const char *text, size_t bytes, struct ucm_word *words)
{
    const unsigned char *start = (const unsigned char *)text;
    struct scanner scanner = {.cursor = {start, start + bytes}, .words = words};
    while (scanner.cursor.at < scanner.cursor.end)
        read_next(&scanner);
    while (scanner.count > 0 && is_final_punctuation(words, scanner.count - 1))
        scanner.count--;
    return scanner.count;
}
