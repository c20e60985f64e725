#include "checker.h"

#include <dlfcn.h>
#include <glob.h>
#include <malloc.h>

enum { HUAWEI = 0x19e5, HIP09_REVISION = 0x30 };

static void read_device_file(const char *name, char *text, int room) {
    char pattern[64];
    glob_t found;
    snprintf(pattern, sizeof pattern, "/sys/class/infiniband/*/%s", name);
    REQUIRE(glob(pattern, 0, NULL, &found) == 0,
            "no RDMA device; start the checker with `fauxband run --`");
    FILE *file = MADE(fopen(found.gl_pathv[0], "re"));
    MADE(fgets(text, room, file));
    OK(fclose(file));
    globfree(&found);
}

static unsigned own_traits(void) {
    char vendor[16], revision[16], layer[16];
    read_device_file("device/vendor", vendor, sizeof vendor);
    read_device_file("device/revision", revision, sizeof revision);
    read_device_file("ports/1/link_layer", layer, sizeof layer);
    if (strtoul(vendor, NULL, 0) != HUAWEI)
        return layer[0] == 'I' ? ~0u : ~(unsigned)INFINIBAND;
    /* Since rdma-core 44, libhns has lost windows and learnt to make room for inline data. */
    bool is_recent = dlsym(RTLD_DEFAULT, "ibv_alloc_dmah");
    unsigned of_hip09 = UD | RNR_TIMER | (is_recent ? LONG_INLINE : 0);
    return (is_recent ? 0 : WINDOWS) | (strtoul(revision, NULL, 0) < HIP09_REVISION ? 0 : of_hip09);
}

static unsigned common;
static bool is_known;

bool has(unsigned traits) {
    if (!is_known)
        common = own_traits();
    is_known = true;
    return (common & traits) == traits;
}

bool has_type(enum ibv_qp_type type) {
    return has(type == IBV_QPT_UC ? UC : type == IBV_QPT_UD ? UD : 0);
}

void traits_meet(void) {
    unsigned theirs = common = own_traits();
    trade(&theirs, sizeof theirs);
    common &= theirs;
    is_known = true;
}

void skip_case(void) {
    if (inherited_descriptor() >= 0)
        exit(0);
    peer_wait();
    exit(SKIPPED);
}

void skip_because(const char *reason) {
    printf("cannot run %s here: %s\n", case_in_hand(), reason);
    exit(SKIPPED);
}

bool is_sanitized(void) {
    return dlsym(RTLD_DEFAULT, "__asan_init");
}

/* No other allocator, Valgrind's included, adds to the C library's own statistics. */
bool has_glibc_allocator(void) {
    void *library = MADE(dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD));
    struct mallinfo2 (*statistics)(void) = MADE(dlsym(library, "mallinfo2"));
    return statistics().arena > 0;
}
