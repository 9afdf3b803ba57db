#include "answers/guards/numbers.h"

#include <pthread.h>

enum { NO_VALUE = -1 };

static const struct {
    int value;
    uint32_t han;
    const char *cardinal, *ordinal;
} numerals[] = {
    {0, U'零', "zero", "zeroth"},
    {1, U'一', "one", "first"},
    {2, U'二', "two", "second"},
    {2, U'两', "two", "second"},
    {3, U'三', "three", "third"},
    {4, U'四', "four", "fourth"},
    {5, U'五', "five", "fifth"},
    {6, U'六', "six", "sixth"},
    {7, U'七', "seven", "seventh"},
    {8, U'八', "eight", "eighth"},
    {9, U'九', "nine", "ninth"},
    {10, U'十', "ten", "tenth"},
    {11, 0, "eleven", "eleventh"},
    {12, 0, "twelve", "twelfth"},
    {13, 0, "thirteen", "thirteenth"},
    {14, 0, "fourteen", "fourteenth"},
    {15, 0, "fifteen", "fifteenth"},
    {16, 0, "sixteen", "sixteenth"},
    {17, 0, "seventeen", "seventeenth"},
    {18, 0, "eighteen", "eighteenth"},
    {19, 0, "nineteen", "nineteenth"},
    {20, 0, "twenty", "twentieth"},
    {30, 0, "thirty", "thirtieth"},
    {40, 0, "forty", "fortieth"},
    {50, 0, "fifty", "fiftieth"},
    {60, 0, "sixty", "sixtieth"},
    {70, 0, "seventy", "seventieth"},
    {80, 0, "eighty", "eightieth"},
    {90, 0, "ninety", "ninetieth"},
    {100, U'百', "hundred", "hundredth"},
    {1000, U'千', "thousand", "thousandth"},
    {10000, U'万', "", ""},
    {1000000, 0, "million", "millionth"},
};

static const char *const ordinal_endings[] = {"st", "nd", "rd", "th"};

static uint64_t cardinals[UCM_COUNT(numerals)], ordinals[UCM_COUNT(numerals)];

static void hash_numerals(void)
{
    for (size_t i = 0; i < UCM_COUNT(numerals); i++) {
        cardinals[i] = ucm_hash_ascii(numerals[i].cardinal);
        ordinals[i] = ucm_hash_ascii(numerals[i].ordinal);
    }
}

static int cardinal_at(const struct ucm_word *words, size_t count, size_t at)
{
    for (size_t i = 0; at < count && i < UCM_COUNT(numerals); i++)
        if (words[at].kind == UCM_WORD_HAN ? words[at].first == numerals[i].han
                                           : words[at].folded == cardinals[i])
            return numerals[i].value;
    return NO_VALUE;
}

static uint64_t key_of(int64_t value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%lld", (long long)value);
    return ucm_hash_ascii(digits);
}

static uint64_t as_ordinal(uint64_t key)
{
    return ucm_hash_add(key, '#');
}

static size_t read_digits(const struct ucm_word *words, size_t count, uint64_t *key)
{
    *key = words->folded;
    for (size_t i = 0; count > 1 && !words[1].gap && i < UCM_COUNT(ordinal_endings); i++)
        if (words[1].folded == ucm_hash_ascii(ordinal_endings[i])) {
            *key = as_ordinal(*key);
            return 2;
        }
    return 1;
}

size_t ucm_number_read(const struct ucm_word *words, size_t count, uint64_t *key)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, hash_numerals);
    if (words->kind == UCM_WORD_DIGITS)
        return read_digits(words, count, key);
    for (size_t i = 0; i < UCM_COUNT(numerals); i++)
        if (words->folded == ordinals[i]) {
            *key = as_ordinal(key_of(numerals[i].value));
            return 1;
        }
    int64_t value = cardinal_at(words, count, 0);
    if (value == NO_VALUE)
        return 0;
    size_t taken = 1;
    bool han = words->kind == UCM_WORD_HAN;
    if (han && value > 0 && value < 10 && cardinal_at(words, count, taken) == 10) {
        value *= 10;
        taken++;
    }
    int units = cardinal_at(words, count, taken);
    if (value >= (han ? 10 : 20) && value < 100 && units > 0 && units < 10) {
        value += units;
        taken++;
    }
    int scale = cardinal_at(words, count, taken);
    if (value > 0 && scale >= 100 && scale > value) {
        value *= scale;
        taken++;
    }
    *key = key_of(value);
    return taken;
}
