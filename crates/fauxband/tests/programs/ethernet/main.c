/* Usage: ethernet CASE */
#include "ethernet.h"

#define CASE(function) {#function, function}
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(frame_bytes),   CASE(offloads),     CASE(lengths),    CASE(switching),
    CASE(loopback),      CASE(dead_link),    CASE(states),     CASE(uses),
    CASE(broken_queues), CASE(filters),      CASE(priorities), CASE(special_rules),
    CASE(bad_rules),     CASE(matchers),     CASE(rss),        CASE(delay_drop),
    CASE(unprivileged),  CASE(lossy_link),   CASE(beside_dc_targets),
};

int main(int count, char **words) {
    CHECK(count == 2);
    check_begin(words[1], "main", 0);
    FOR_EACH(each, cases)
        if (strcmp(each->name, words[1]) == 0) {
            each->run();
            return 0;
        }
    FAIL("there is no such case");
}
