/* All that the library exports for UCM's own Python package. It may change in any release.
 * python/ucm/_native.py mirrors it, and tests/python/test_abi.py holds the two equal. Each struct
 * is defined by its module, so that any module can include this. */
#ifndef UCM_PYTHON_ABI_H
#define UCM_PYTHON_ABI_H

#include "ucm/store.h"

#include <stdbool.h>

enum ucm_log_level { UCM_LOG_DEBUG, UCM_LOG_INFO, UCM_LOG_WARNING, UCM_LOG_ERROR };
enum ucm_metric_kind { UCM_COUNTER, UCM_GAUGE, UCM_HISTOGRAM };

struct ucm_answer;
struct ucm_answers;
struct ucm_bridge;
struct ucm_bridge_request;
struct ucm_scan_options;
struct ucm_scan_result;
struct ucm_draft;
struct ucm_inspection;
struct ucm_metric;
struct ucm_tier_info;
struct ucm_question;
struct ucm_reading;
struct ucm_rope_batch;
struct ucm_rope_model;
struct ucm_sparse_batch;
struct ucm_sparse_model;
struct ucm_sparse_slots;

/* ---- Logs, settings and memory ---- */

/* Call ucm_private_log only if this returns true. */
UCM_API bool ucm_private_log_wants(enum ucm_log_level level);
UCM_API void ucm_private_log(enum ucm_log_level level, const char *message);
/* NULL past the last. */
UCM_API const char *ucm_private_setting_key(size_t index);
/* The bytes in a text such as "1.5 GiB", or -1. A number alone counts `bare_unit` bytes each. */
UCM_API double ucm_private_parse_size(const char *text, double bare_unit);
/* The seconds in a text such as "30d", or -1. */
UCM_API double ucm_private_parse_seconds(const char *text);
/* Writes the id of each key in a key file, the current one first. Returns their count, 2 at most.
 */
UCM_API int ucm_private_key_ids(const char *path, uint64_t *ids);
/* Memory that can be taken without swapping, within the limit of this process's cgroup and of each
 * one above it. */
UCM_API uint64_t ucm_private_available_memory(void);

/* ---- Metrics: base/metrics.h ---- */

/* Finds or makes a series, which lives as long as the process. `labels` has the label values,
 * joined by commas. NULL if there are too many series, a text is too long, or the series has
 * another kind. The calls that update a series ignore NULL. */
UCM_API struct ucm_metric *ucm_private_metric(enum ucm_metric_kind kind, const char *name,
                                              const char *labels);
/* Adds to a counter, sets a gauge, or gives a histogram a sample. */
UCM_API void ucm_private_metric_update(struct ucm_metric *metric, double value);
/* A histogram drops samples beyond this many, until they are taken. It starts at 10,000. */
UCM_API void ucm_private_metrics_limit(size_t samples);
/* Writes the series that are new or have changed since they were taken. Returns how many. */
UCM_API size_t ucm_private_metrics_changed(struct ucm_metric **out, size_t capacity);
/* With `takes`, a counter or a histogram is reset as it is read. */
UCM_API void ucm_private_metric_read(struct ucm_metric *metric, bool takes,
                                     struct ucm_reading *out);
UCM_API void ucm_private_reading_free(struct ucm_reading *reading);

/* ---- The store ---- */

/* Keeps a test store's transfers out of the metrics. Call it before the first task. */
UCM_API void ucm_private_store_hide_transfers(ucm_store *store);
/* False while a lower tier is out of service, or its last lookup failed. */
UCM_API bool ucm_private_store_is_healthy(ucm_store *store);
/* The length, in blocks, of the longest prefix of these ids that was added before and is still
 * remembered. Only every `stride`th id counts. With `adds`, they are then added. */
UCM_API size_t ucm_private_store_shared_blocks(ucm_store *store, const ucm_id *ids, size_t count,
                                               size_t stride, bool adds);
/* As ucm_dump of all shards, for ids that nothing else has, but only to Cache. The records are
 * pinned from the start until the task is freed. */
UCM_API int ucm_private_offload(ucm_store *store, const struct ucm_batch *batch, ucm_task **task);
/* Finds the tier of each record. Each id ends a record of `blocks`; the layout's have one block. It
 * asks Cache, or with `below` the lower tiers: only their indexes, unless `may_wait`. */
UCM_API int ucm_private_locate(ucm_store *store, const struct ucm_batch *batch, uint32_t blocks,
                               bool below, bool may_wait, ucm_task **out);
/* The most that a new pool in the directory would be given. */
UCM_API uint64_t ucm_private_cache_room(const char *directory);
/* Removes the directory's left-over pools, as far as they could keep an engine from starting. */
UCM_API void ucm_private_cache_reclaim(const char *directory);
/* Removes the pool at `path`, unless a process uses it. Without `discards`, a pool that has dirty
 * records stays too, and their number is returned. */
UCM_API int ucm_private_cache_free(const char *path, bool discards);

/* ---- Tiers in Python: tier/bridge.h ---- */

/* The first store to open with this `bridge_id` and a stage of this name gets the bridge. */
UCM_API int ucm_private_bridge_create(const char *id, const char *name, const ucm_id *identity,
                                      struct ucm_bridge **out);
/* Waits for a request of one of the `kinds`, and gives the oldest with others of its kind.
 * Returns their number, or 0 once the bridge has ended. */
UCM_API size_t ucm_private_bridge_take(struct ucm_bridge *bridge, uint32_t kinds,
                                       struct ucm_bridge_request **requests, size_t max_count);
UCM_API void ucm_private_bridge_answer(struct ucm_bridge *bridge,
                                       struct ucm_bridge_request *const *requests, size_t count);
/* Fails the requests that are not taken yet, and all later ones. */
UCM_API void ucm_private_bridge_end(struct ucm_bridge *bridge);
/* After the end and the last answer. The store may outlive this. */
UCM_API void ucm_private_bridge_free(struct ucm_bridge *bridge);

/* ---- S3's profile and credentials: tier/s3/supplied.h ---- */

/* For the store that opens with this `bridge_id`. The AWS variables outrank it. Text that the
 * profile lacks is empty. */
UCM_API int ucm_private_s3_profile_add(const char *bridge_id, const char *region,
                                       const char *endpoint, const char *ca_bundle);
/* Until there are keys, requests fail with this message. */
UCM_API void ucm_private_s3_profile_fail(const char *bridge_id, const char *failure);
/* Any thread may call, also after the removal. If it fails, the earlier keys stay. */
UCM_API int ucm_private_s3_profile_set_keys(const char *bridge_id, const char *id,
                                            const char *secret, const char *token);
UCM_API void ucm_private_s3_profile_remove(const char *bridge_id);

/* ---- The `ucm` command: inspect/types.h ---- */

/* Only reads the settings, which must outlive it. */
UCM_API int ucm_private_inspection_open(const struct ucm_setting *settings, size_t count,
                                        struct ucm_inspection **out);
/* Finds each tier's state, once. Fails only for a config error. May hang in a mount. */
UCM_API int ucm_private_inspection_reach(struct ucm_inspection *inspection);
/* NULL past the last. */
UCM_API const struct ucm_tier_info *
ucm_private_inspection_tier(const struct ucm_inspection *inspection, size_t index);
/* Begins a scan of a tier that is there. Both structs must outlive the scan. */
UCM_API int ucm_private_inspection_begin(struct ucm_inspection *inspection, size_t index,
                                         const struct ucm_scan_options *options,
                                         struct ucm_scan_result *result);
/* Takes one of the tier's steps. They may run in any order, on many threads at once. */
UCM_API void ucm_private_inspection_step(struct ucm_inspection *inspection, uint32_t step);
/* After a scan that removes from every tier: overwrites what a pool has left of any record that it
 * no longer holds. A pool that cannot be read is removed instead. It waits for records that
 * are being filled, or else drops them. */
UCM_API int ucm_private_inspection_erase(struct ucm_inspection *inspection, size_t index,
                                         bool drops_unfinished);
/* Sets the budget of a directory that is there, and evicts down to it. */
UCM_API int ucm_private_inspection_resize(struct ucm_inspection *inspection, size_t index,
                                          uint64_t budget);
/* Fails unless each of Valkey's primaries answers, and evicts. */
UCM_API int ucm_private_inspection_check_valkey(struct ucm_inspection *inspection);
/* As tier/s3/notes.h, for a tier that is S3 or Valkey. It need not have been reached. */
UCM_API int ucm_private_inspection_get(struct ucm_inspection *inspection, size_t index,
                                       const char *name, char *content, size_t room);
UCM_API int ucm_private_inspection_put(struct ucm_inspection *inspection, size_t index,
                                       const char *name, const char *content, size_t bytes);
UCM_API void ucm_private_inspection_close(struct ucm_inspection *inspection);
/* Whether other hosts may change the directory. If so, drops what this host has cached of the file.
 */
UCM_API bool ucm_private_refresh_if_shared(const char *directory, const char *file);

/* ---- The answer cache: answers/types.h ---- */

/* Makes the file if there is none, and evicts down to `capacity` bytes. */
UCM_API int ucm_private_answers_open(const char *path, uint64_t capacity, struct ucm_answers **out);
UCM_API void ucm_private_answers_close(struct ucm_answers *answers);
/* Replaces what the key had. `text` is what drafts are made from, and `reply` is opaque. An answer
 * takes UCM_MAX_ANSWER_BYTES and a quarter of the capacity at most. */
UCM_API int ucm_private_answers_put(struct ucm_answers *answers,
                                    const struct ucm_question *question, const char *text,
                                    size_t text_bytes, const char *reply, size_t reply_bytes,
                                    int64_t lifetime_ns);
/* These return how many answers they wrote to `out`, nearest first. Free each. */
UCM_API int ucm_private_answers_exact(struct ucm_answers *answers,
                                      const struct ucm_question *question, struct ucm_answer **out);
/* The nearest in the scope that passes the guards. If none does, `veto` is the first objection. */
UCM_API int ucm_private_answers_similar(struct ucm_answers *answers,
                                        const struct ucm_question *question, float min_similarity,
                                        struct ucm_answer **out, const char **veto);
/* Up to UCM_MAX_NEIGHBOURS from all the partition, unguarded: good for drafts alone. */
UCM_API int ucm_private_answers_near(struct ucm_answers *answers,
                                     const struct ucm_question *question, float min_similarity,
                                     struct ucm_answer **out);
UCM_API void ucm_private_answer_free(struct ucm_answer *answer);
/* Removes one of the tenant's answers, or all if `key` is NULL. Returns how many, once no file
 * has their text. After -EBUSY they may be removed while their text is still there. */
UCM_API int64_t ucm_private_answers_remove(struct ucm_answers *answers, const ucm_id *tenant,
                                           const ucm_id *key);
/* The same for every tenant's answers that were last used before then, and for whatever an earlier
 * release left in the file of those that it removed. Servers may use the file meanwhile. */
UCM_API int64_t ucm_private_answers_purge(const char *path, int64_t used_before_ns);
/* The same for the answers with this tag, and for those that an earlier release left untagged. */
UCM_API int64_t ucm_private_answers_erase(const char *path, const ucm_id *tag);
/* Takes the longest match that is followed by a token, and the earliest of equals. A match of fewer
 * than `shortest` tokens guesses nothing; a longer one guesses further, up to `max_count`. */
UCM_API struct ucm_draft ucm_private_draft(const int32_t *source, size_t source_count,
                                           const int32_t *context, size_t context_count,
                                           size_t shortest, size_t max_count);
#define UCM_MAX_CLAUSES 4
/* Writes each clause to `out` as UTF-8 that ends with a NUL, and returns how many there are: 0 for
 * a simple question, one over UCM_MAX_QUESTION_BYTES, or too little room. Any thread may call. */
UCM_API int ucm_private_clauses(const char *question, size_t bytes, char *out, size_t capacity);

/* ---- Sparse attention: sparse/sparse.h and rope/rope.h. Python checks the arguments ---- */

/* Refuses a shape that the kernels cannot take, or else completes it. Needs none of its memory. */
UCM_API int ucm_private_sparse_measure(struct ucm_sparse_model *model);
/* Records each row's query, and summarises its blocks up to `end`. Strides are in elements. */
UCM_API void ucm_private_sparse_observe(const struct ucm_sparse_model *model,
                                        const struct ucm_sparse_batch *batch, int layer,
                                        const void *queries, int64_t token_stride,
                                        int64_t head_stride);
/* Scores each row's candidates and chooses the best, in their order. Of equals, the later win.
 * With `use_openmp`, it shares the work among the calling thread's OpenMP threads. */
UCM_API int ucm_private_sparse_select(const struct ucm_sparse_model *model,
                                      const struct ucm_sparse_batch *batch, int layer,
                                      bool use_openmp);
/* Writes each row's blocks over its row of `table`, with the partly filled one last. */
UCM_API void ucm_private_sparse_write_table(const struct ucm_sparse_model *model,
                                            const struct ucm_sparse_batch *batch, int layer,
                                            int *table, int table_stride);
/* Makes the slots of the best `keep` candidates live, and gives slots to those that have none. If
 * there are spare slots, no live one is given away, so fewer blocks may change. Returns how many
 * slots need a load, and lists them in `loads`. */
UCM_API int ucm_private_sparse_assign(const float *scores, int first, int end, int keep,
                                      const struct ucm_sparse_slots *slots, int *loads);
/* `queries` and `output` are [token][query head][channel]. */
UCM_API int ucm_private_rope_attend(const struct ucm_rope_model *model,
                                    const struct ucm_rope_batch *batch, int layer,
                                    const float *queries, float *output);
/* Gives the KV in those slots as [token][KV head][channel], with each key moved on by its shift. */
UCM_API void ucm_private_rope_read(const struct ucm_rope_model *model, int layer,
                                   const int64_t *slots, const int *shifts, size_t count,
                                   float *keys, float *values);

#endif
