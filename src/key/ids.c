#include "base/arguments.h"
#include "base/error.h"
#include "base/sys.h"
#include "base/util.h"
#include "key/hasher.h"

#include <stdlib.h>

int ucm_namespace(enum ucm_hash hash, const struct ucm_field *fields, size_t count, ucm_id *out)
{
    if (!out || !UCM_VALID_ARRAY(fields, count))
        return UCM_FAIL(EINVAL, "fields or out is NULL or misaligned");
    for (size_t i = 0; i < count; i++)
        if (!fields[i].name || (!fields[i].data && fields[i].bytes > 0))
            return UCM_FAIL(EINVAL, "field %zu has a NULL name or data", i);

    struct ucm_hasher hasher;
    int rc = ucm_hasher_open(&hasher, hash);
    if (rc < 0)
        return rc;
    for (size_t i = 0; i < count; i++) {
        ucm_hasher_add(&hasher, UCM_TAG_NAME, fields[i].name, strlen(fields[i].name));
        ucm_hasher_add(&hasher, UCM_TAG_VALUE, fields[i].data, fields[i].bytes);
    }
    ucm_hasher_digest(&hasher, out);
    return ucm_hasher_close(&hasher);
}

static int check_prompt(const struct ucm_prompt *prompt)
{
    if (!UCM_VALID_PTR(prompt) || prompt->size < sizeof *prompt)
        return UCM_FAIL(
            EINVAL,
            "the prompt is NULL or misaligned, or its size is not sizeof(struct ucm_prompt)");
    if (prompt->block_tokens == 0 || prompt->first_token % prompt->block_tokens != 0)
        return UCM_FAIL(EINVAL, "block_tokens must be positive and divide first_token");
    if (!UCM_VALID_ARRAY(prompt->tokens, prompt->token_count) ||
        !UCM_VALID_ARRAY(prompt->extras, prompt->extra_count))
        return UCM_FAIL(EINVAL, "the prompt's tokens or extras are NULL or misaligned");
    for (size_t i = 0; i < prompt->extra_count; i++) {
        const struct ucm_extra *extra = &prompt->extras[i];
        if (!extra->data && extra->bytes > 0)
            return UCM_FAIL(EINVAL, "extra %zu has NULL data", i);
        if (extra->row_bytes > 0 && extra->bytes % extra->row_bytes != 0)
            return UCM_FAIL(EINVAL, "extra %zu is not a whole number of rows", i);
    }
    return 0;
}

struct range {
    uint64_t first, end;
};

/* Those of the tokens from `start` up to `end` that `extra` has something for. */
static struct range tokens_of(const struct ucm_extra *extra, uint64_t start, uint64_t end)
{
    uint64_t tokens = extra->row_bytes ? extra->bytes / extra->row_bytes : 1;
    return (struct range){ucm_max(start, extra->token), ucm_min(end, extra->token + tokens)};
}

/* The same for the prompt's first `count` blocks. */
static struct range blocks_of(const struct ucm_extra *extra, const struct ucm_prompt *prompt,
                              size_t count)
{
    uint64_t start = prompt->first_token, width = prompt->block_tokens;
    struct range tokens = tokens_of(extra, start, start + count * width);
    if (tokens.first >= tokens.end)
        return (struct range){0};
    return (struct range){(tokens.first - start) / width, ucm_divide_up(tokens.end - start, width)};
}

/* A counting sort, which keeps the prompt's order within a block. Returns an array in which the
 * numbers of block b's extras lie from index [b] up to index [b + 1]; NULL without memory. */
static size_t *sort_extras_by_block(const struct ucm_prompt *prompt, size_t count)
{
    size_t length = count + 1;
    for (size_t i = 0; i < prompt->extra_count; i++) {
        struct range blocks = blocks_of(&prompt->extras[i], prompt, count);
        length += blocks.end - blocks.first;
    }
    size_t *sorted = UCM_SYS_POINTER(calloc, length, sizeof *sorted);
    if (!sorted)
        return NULL;
    for (size_t i = 0; i < prompt->extra_count; i++)
        for (struct range b = blocks_of(&prompt->extras[i], prompt, count); b.first < b.end;)
            sorted[b.first++]++;
    for (size_t block = 0; block <= count; block++)
        sorted[block] += block ? sorted[block - 1] : count + 1;
    for (size_t i = prompt->extra_count; i-- > 0;)
        for (struct range b = blocks_of(&prompt->extras[i], prompt, count); b.first < b.end;)
            sorted[--sorted[b.first++]] = i;
    return sorted;
}

/* Adds what `extra` has for the tokens from `start` up to `end`, which must be something. */
static void add_extra(struct ucm_hasher *hasher, const struct ucm_extra *extra, uint64_t start,
                      uint64_t end)
{
    struct range tokens = tokens_of(extra, start, end);
    uint64_t first = tokens.first, last = tokens.end;
    uint32_t place[] = {extra->kind, (uint32_t)(first - start), extra->row_bytes};
    ucm_hasher_add(hasher, UCM_TAG_EXTRA_PLACE, place, sizeof place);
    if (extra->row_bytes == 0)
        ucm_hasher_add(hasher, UCM_TAG_EXTRA_DATA, extra->data, extra->bytes);
    else
        ucm_hasher_add(hasher, UCM_TAG_EXTRA_DATA,
                       (const char *)extra->data + (first - extra->token) * extra->row_bytes,
                       (last - first) * extra->row_bytes);
}

int64_t ucm_block_ids(const struct ucm_prompt *prompt, ucm_id *ids, size_t capacity)
{
    int rc = check_prompt(prompt);
    if (rc < 0)
        return rc;
    if (!ids && capacity > 0)
        return UCM_FAIL(EINVAL, "ids is NULL");
    size_t width = prompt->block_tokens;
    size_t usable = prompt->token_count - ucm_min(prompt->token_count, prompt->lookahead);
    size_t count = ucm_min(usable / width, capacity);
    size_t *sorted = sort_extras_by_block(prompt, count);
    if (!sorted)
        return UCM_OUT_OF_MEMORY();
    struct ucm_hasher hasher;
    rc = ucm_hasher_open(&hasher, (enum ucm_hash)prompt->hash);
    if (rc < 0) {
        free(sorted);
        return rc;
    }

    for (size_t block = 0; block < count; block++) {
        const uint32_t *tokens = prompt->tokens + block * width;
        uint64_t start = prompt->first_token + block * width;
        ucm_hasher_add(&hasher, UCM_TAG_PARENT, block ? &ids[block - 1] : &prompt->parent,
                       sizeof(ucm_id));
        ucm_hasher_add(&hasher, UCM_TAG_TOKENS, tokens, width * sizeof *tokens);
        if (prompt->lookahead > 0)
            ucm_hasher_add(&hasher, UCM_TAG_LOOKAHEAD, tokens + width,
                           prompt->lookahead * sizeof *tokens);
        for (size_t i = sorted[block]; i < sorted[block + 1]; i++)
            add_extra(&hasher, &prompt->extras[sorted[i]], start, start + width);
        ucm_hasher_digest(&hasher, &ids[block]);
    }
    free(sorted);
    rc = ucm_hasher_close(&hasher);
    return rc < 0 ? rc : (int64_t)count;
}
