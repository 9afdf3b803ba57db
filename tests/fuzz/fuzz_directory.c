/* What Posix reads other than records: the ledger, and the names of files. */
#include "base/kernels.h"
#include "fuzz.h"
#include "tier/file/ledger.h"

#include <inttypes.h>

#define CHECKSUMMED offsetof(struct ucm_ledger_entry, checksum)

static void check_ledger(const void *bytes, size_t count)
{
    struct ucm_ledger_entry entry;
    int rc = ucm_ledger_parse(bytes, count, &entry);
    REQUIRE(rc == 0 || rc == -EBADMSG);
    if (rc < 0)
        return;
    REQUIRE(count >= sizeof entry && memcmp(&entry, bytes, sizeof entry) == 0);
    REQUIRE(memcmp(entry.magic, "UCMLEDG1", 8) == 0 &&
            entry.checksum == ucm_crc32c(0, bytes, CHECKSUMMED));
    REQUIRE(entry.budget == 0 || entry.budget >= UCM_MIB);
    REQUIRE(entry.budget < INT64_MAX / 2 && entry.used < INT64_MAX / 2); /* sums cannot overflow */
}

static void check_sealed_ledger(struct input input)
{
    struct ucm_ledger_entry entry = {.magic = "UCMLEDG1"}, parsed;
    entry.budget = take(&input, 8);
    entry.used = take(&input, 8);
    entry.checksum = ucm_crc32c(0, &entry, CHECKSUMMED);
    check_ledger(&entry, sizeof entry);
    if (entry.budget >= UCM_MIB && ucm_max(entry.budget, entry.used) <= UINT64_C(1) << 60)
        REQUIRE(ucm_ledger_parse(&entry, sizeof entry, &parsed) == 0);
    ((uint8_t *)&entry)[take(&input, 1) % sizeof entry] ^= (uint8_t)(take(&input, 1) | 1);
    REQUIRE(ucm_ledger_parse(&entry, sizeof entry, &parsed) == -EBADMSG);
}

/* A name that is taken for one of ours may be removed, so it must be exactly as we would write it.
 */
static void check_name(struct input input)
{
    char *name = take_text(&input), start[64];
    struct ucm_file_name file = ucm_parse_file_name(name);
    if (file.kind == UCM_FILE_RECORD)
        REQUIRE(strcmp(name, ucm_id_hex(&file.key).text) == 0);
    if (file.kind == UCM_FILE_TEMPORARY) {
        snprintf(start, sizeof start, "%s.%08" PRIx32, ucm_id_hex(&file.key).text, file.host);
        REQUIRE(strlen(name) == 53 && strncmp(name, start, 41) == 0);
        REQUIRE(strspn(name + 41, "0123456789abcdef") == 8 && strcmp(name + 49, ".tmp") == 0);
    }
    free(name);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    check_ledger(data, size);
    check_sealed_ledger((struct input){data, size});
    check_name((struct input){data, size});
    return 0;
}
