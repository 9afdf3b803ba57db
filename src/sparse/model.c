#include "base/error.h"
#include "base/util.h"
#include "sparse/kernels.h"
#include "sparse/sparse.h"

static bool is_strips(int count, int most)
{
    return count > 0 && count <= most && count % UCM_SPARSE_STRIP == 0;
}

static int check(const struct ucm_sparse_model *model)
{
    if (!is_strips(model->block_tokens, UCM_SPARSE_MAX_BLOCK_TOKENS))
        return UCM_FAIL(EINVAL,
                        "sparse attention needs a multiple of %d tokens in a block, up to %d, and "
                        "not %d: set --block-size 32",
                        UCM_SPARSE_STRIP, UCM_SPARSE_MAX_BLOCK_TOKENS, model->block_tokens);
    if (!is_strips(model->head_size, UCM_SPARSE_MAX_HEAD_SIZE))
        return UCM_FAIL(EINVAL,
                        "sparse attention needs a multiple of %d channels in a head, up to %d, and "
                        "this model has %d: remove ucm_sparse_config",
                        UCM_SPARSE_STRIP, UCM_SPARSE_MAX_HEAD_SIZE, model->head_size);
    if (model->summary == UCM_PRUNED && (model->merge < 1 || model->block_tokens % model->merge))
        return UCM_FAIL(EINVAL, "blk_repre_inner_token_merge is %d: it must divide a block's %d",
                        model->merge, model->block_tokens);
    return 0;
}

static int head_bytes(const struct ucm_sparse_model *model)
{
    int tokens = model->block_tokens;
    switch (model->summary) {
    case UCM_SKETCH:
        return model->head_size * (4 * tokens / model->group_tokens + tokens * model->bits / 8);
    case UCM_HASH:
        return model->hash_bits / 8 * tokens;
    case UCM_PRUNED:
        return 2 * model->channels * model->unit_stride;
    default:
        return 2 * model->head_size;
    }
}

int ucm_private_sparse_measure(struct ucm_sparse_model *model)
{
    int rc = check(model);
    if (rc < 0)
        return rc;
    model->group_tokens = model->block_tokens % 32 == 0 ? 32 : 16;
    for (model->hash_bits = 32; model->hash_bits < model->head_size;)
        model->hash_bits *= 2;
    if (model->summary == UCM_PRUNED)
        model->unit_stride = (int)ucm_round_up((uint64_t)(model->block_tokens / model->merge),
                                               UCM_SPARSE_UNIT_ALIGNMENT);
    model->head_bytes = head_bytes(model);
    int page_head_bytes =
        2 * model->block_tokens * model->head_size * (int)ucm_element_bytes(model);
    model->page_summaries = page_head_bytes / model->head_bytes;
    return 0;
}
