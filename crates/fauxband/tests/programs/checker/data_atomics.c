/* Atomics that race each other. */
#include "checker.h"

enum { THREADS = 3, BATCH = 25, INCREMENTS = 40 * BATCH, SWAPS = 60 };

struct adder {
    pthread_t thread;
    struct end *end;
    struct region counter;
    uint64_t sum_of_old_values;
};

static void *add_by_fetch(void *argument) {
    struct adder *adder = argument;
    for (int done = 0; done < INCREMENTS; done += BATCH) {
        for (int i = 0; i < BATCH; i++)
            POST(adder->end, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .id = i, .compare_add = 1,
                 .local_offset = 8 * i, .remote = &adder->counter);
        for (int i = 0; i < BATCH; i++) {
            expect_sent(adder->end, i, IBV_WC_SUCCESS);
            adder->sum_of_old_values += take_word(adder->end->local.bytes + 8 * i);
        }
    }
    return NULL;
}

static void *add_by_swap(void *argument) {
    struct adder *adder = argument;
    uint64_t guess = 0;
    for (int done = 0; done < SWAPS;) {
        PERFORM(adder->end, .opcode = IBV_WR_ATOMIC_CMP_AND_SWP, .compare_add = guess,
                .swap = guess + 1, .remote = &adder->counter);
        uint64_t old = take_word(adder->end->local.bytes);
        if (old == guess) {
            adder->sum_of_old_values += old++;
            done++;
        }
        guess = old;
    }
    return NULL;
}

/* Every thread has its own QP to one word: across the fabric, or by loopback on the target. */
static void verify_increments_add_up(void *add(void *), uint64_t each) {
    struct buffer word = buffer_create(adapter()->pd, 8);
    struct region counter = buffer_region(&word);
    put_word(word.bytes, 0);
    SHARE_FROM_TARGET(counter);
    struct adder adders[THREADS];
    FOR_EACH(adder, adders) {
        struct end *across = CONNECTED();
        *adder =
            (struct adder){.end = plays(ROLE_TARGET) ? LOOPBACK() : across, .counter = counter};
    }
    rendezvous();
    FOR_EACH(adder, adders) {
        OK(pthread_create(&adder->thread, NULL, add, adder));
    }
    uint64_t sum = 0;
    FOR_EACH(adder, adders) {
        OK(pthread_join(adder->thread, NULL));
        sum += adder->sum_of_old_values;
    }
    uint64_t other_sum = sum, total = 2 * THREADS * each;
    trade(&other_sum, sizeof other_sum);
    TARGET {
        CHECK_EQ(take_word(word.bytes), total);
        CHECK_EQ(sum + other_sum, total * (total - 1) / 2);
        expect_clean(&word);
    }
}

PAIR(data, concurrent_fetch_and_adds_add_up) {
    verify_increments_add_up(add_by_fetch, INCREMENTS);
}

PAIR(data, concurrent_compare_and_swaps_add_up) {
    verify_increments_add_up(add_by_swap, SWAPS);
}
