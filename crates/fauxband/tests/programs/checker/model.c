/* The model of pinned pages, and the steps that change both it and the process. */
#include "checker.h"

#include "model.h"

#include <stdarg.h>

enum { SEQUENCES = 12, STEPS = 120, PLACES = 16, LONGEST = 6, FILE_PAGES = 8 };
/* No step makes more pages than there are places. */
enum { MOST_PAGES = FILE_PAGES + (STEPS + 1) * PLACES };

/* One page of addresses. */
struct place {
    uint8_t *page; /* the model's bytes, or null if nothing is mapped */
    int protection;
    bool is_shared;
    /* Neighbours with the same number are certain to be one mapping, as mremap requires. */
    int mapping;
};

struct pin {
    size_t start, length; /* in bytes from the arena's start; no length if the slot is free */
    bool is_writable;
    uint8_t *pages[PLACES];
};

struct span {
    int first, count;
};

static const struct pinner *pinner;
static size_t page;
static uint8_t *arena, *store, *transit;
static int file, pages_used, mappings_made;
static struct place places[PLACES];
static struct pin pins[PIN_SLOTS];
static char history[STEPS + PIN_SLOTS + 1][100];
static int steps_taken;

#define FOR_EACH_PLACE(index, span) \
    for (int index = (span).first; index < (span).first + (span).count; index++)

static __attribute__((format(printf, 1, 2))) void record(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(history[steps_taken++], sizeof history[0], format, arguments);
    va_end(arguments);
}

static void print_history(void) {
    fprintf(stderr, "  the steps, on %d pages at %p, where A+B is B pages from page A:\n", PLACES,
            arena);
    for (int i = 0; i < steps_taken; i++)
        fprintf(stderr, "  %3d. %s\n", i + 1, history[i]);
}

static void report_fault(int signal) {
    FAIL("%s at an address that the model allows", strsignal(signal));
}

static uint8_t *new_page(void) {
    CHECK(pages_used < MOST_PAGES);
    return memset(store + pages_used++ * page, 0, page);
}

static uint8_t *address_of(int place) {
    return arena + place * page;
}

static struct span random_span(void) {
    int first = random_below(PLACES);
    return (struct span){first, 1 + random_below(MIN(LONGEST, PLACES - first))};
}

/* Cuts the span short at the end of the mapping that it starts in. */
static struct span within_one_mapping(struct span span) {
    int count = 0;
    while (count < span.count && places[span.first + count].page &&
           places[span.first + count].mapping == places[span.first].mapping)
        count++;
    return (struct span){span.first, count};
}

static bool allows(int place, int protection) {
    return places[place].page && (places[place].protection & protection) == protection;
}

static void forget(struct span span) {
    FOR_EACH_PLACE(i, span)
        places[i] = (struct place){0};
}

static void map_private(struct span span) {
    record("map %d+%d, private", span.first, span.count);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    MAPPED(mmap(address_of(span.first), span.count * page, READ_WRITE, flags, -1, 0));
    mappings_made++;
    FOR_EACH_PLACE(i, span)
        places[i] = (struct place){new_page(), READ_WRITE, false, mappings_made};
}

static void step_map_private(void) {
    map_private(random_span());
}

static void step_map_shared(void) {
    struct span span = random_span();
    int from = random_below(FILE_PAGES - span.count + 1);
    record("map %d+%d, shared, from page %d of the file", span.first, span.count, from);
    MAPPED(mmap(address_of(span.first), span.count * page, READ_WRITE, MAP_SHARED | MAP_FIXED, file,
                from * page));
    mappings_made++;
    FOR_EACH_PLACE(i, span)
        places[i] = (struct place){store + from++ * page, READ_WRITE, true, mappings_made};
}

static void step_unmap(void) {
    struct span span = random_span();
    span.count = (span.count + 1) / 2;
    record("munmap %d+%d", span.first, span.count);
    OK(munmap(address_of(span.first), span.count * page));
    forget(span);
}

/* madvise skips a hole, goes on, and then reports it. */
static void step_discard(void) {
    struct span span = random_span();
    record("MADV_DONTNEED %d+%d", span.first, span.count);
    bool has_hole = false;
    FOR_EACH_PLACE(i, span) {
        has_hole |= !places[i].page;
        if (places[i].page && !places[i].is_shared)
            places[i].page = new_page();
    }
    int result = madvise(address_of(span.first), span.count * page, MADV_DONTNEED);
    CHECK_EQ(result ? errno : 0, has_hole ? ENOMEM : 0);
}

static void step_protect(void) {
    static const int protections[] = {PROT_NONE, PROT_READ, READ_WRITE, READ_WRITE};
    struct span span = within_one_mapping(random_span());
    int protection = protections[random_below(COUNT(protections))];
    if (span.count == 0)
        return;
    record("mprotect %d+%d to %d", span.first, span.count, protection);
    OK(mprotect(address_of(span.first), span.count * page, protection));
    mappings_made++;
    FOR_EACH_PLACE(i, span) {
        places[i].protection = protection;
        places[i].mapping = mappings_made;
    }
}

static void remap(struct span from, struct span to, int flags) {
    record("mremap %d+%d to %d+%d", from.first, from.count, to.first, to.count);
    CHECK(MAPPED(mremap(address_of(from.first), from.count * page, to.count * page, flags,
                        address_of(to.first))) == address_of(to.first));
    struct place old[LONGEST];
    memcpy(old, &places[from.first], from.count * sizeof old[0]);
    forget(from);
    mappings_made++;
    for (int i = 0; i < to.count; i++) {
        struct place *place = &places[to.first + i];
        *place = old[0];
        place->page = i < from.count ? old[i].page : new_page();
        place->mapping = mappings_made;
    }
}

/* A shared mapping never grows, since it could pass the end of the file. */
static void step_move(void) {
    struct span from = within_one_mapping(random_span()), to = random_span();
    if (places[from.first].is_shared)
        to.count = MIN(to.count, from.count);
    if (from.count && (from.first + from.count <= to.first || to.first + to.count <= from.first))
        remap(from, to, MREMAP_MAYMOVE | MREMAP_FIXED);
}

static void step_resize(void) {
    struct span from = within_one_mapping(random_span());
    int end = from.first + from.count;
    if (from.count && end < PLACES && !places[end].page && !places[from.first].is_shared)
        remap(from, (struct span){from.first, from.count + 1}, 0);
    else if (from.count > 1)
        remap(from, (struct span){from.first, from.count - 1}, 0);
}

static void step_store(void) {
    int place = random_below(PLACES);
    size_t offset = random_below(page), length = 1 + random_below(page - offset);
    uint64_t key = random_key();
    if (!allows(place, READ_WRITE))
        return;
    record("store %zu bytes at byte %zu of page %d", length, offset, place);
    fill_pattern(address_of(place) + offset, length, key);
    fill_pattern(places[place].page + offset, length, key);
}

static void deregister(int slot) {
    record("deregister region %d", slot);
    pinner->unpin(slot);
    pins[slot].length = 0;
}

/* Now and then that of the last registration, since pages that are often registered are kept. */
static struct span span_to_register(void) {
    static struct span last;
    if (last.count == 0 || random_below(3))
        last = random_span();
    return last;
}

static void step_register_or_deregister(void) {
    int slot = random_below(PIN_SLOTS);
    struct pin *pin = &pins[slot];
    if (pin->length)
        return deregister(slot);

    struct span span = span_to_register();
    size_t head = random_below(2) * random_below(page / 2);
    size_t tail = random_below(2) * random_below(page / 2);
    size_t start = span.first * page + head, length = span.count * page - head - tail;
    bool is_writable = random_below(4) || !pinner->pins_read_only, is_allowed = true;
    record("register region %d on %d+%d less %zu and %zu bytes, %s", slot, span.first, span.count,
           head, tail, is_writable ? "writable" : "read-only");
    FOR_EACH_PLACE(i, span) {
        is_allowed &= allows(i, is_writable ? READ_WRITE : PROT_READ);
        pin->pages[i] = places[i].page;
    }
    CHECK_EQ(pinner->pin(slot, arena + start, length, is_writable) ? 0 : errno,
             is_allowed ? 0 : EFAULT);
    pin->start = start;
    pin->length = is_allowed ? length : 0;
    pin->is_writable = is_writable;
}

static uint8_t *pinned_byte(const struct pin *pin, size_t offset) {
    return pin->pages[(pin->start + offset) / page] + (pin->start + offset) % page;
}

/* At most a page, since a region may hold one page of the file twice. */
static void step_write(void) {
    int slot = random_below(PIN_SLOTS);
    struct pin *pin = &pins[slot];
    if (!pin->length || !pin->is_writable)
        return;
    size_t offset = random_below(pin->length);
    size_t length = 1 + random_below(MIN(page, pin->length - offset));
    record("write %zu bytes at byte %zu of region %d", length, offset, slot);
    fill_pattern(transit, length, random_key());
    pinner->write(slot, offset, transit, length);
    for (size_t i = 0; i < length; i++)
        *pinned_byte(pin, offset + i) = transit[i];
}

static void compare(const uint8_t *actual, const uint8_t *expected, size_t length, const char *what,
                    int number, size_t position) {
    if (memcmp(actual, expected, length) == 0)
        return;
    size_t i = 0;
    while (i + 1 < length && actual[i] == expected[i])
        i++;
    FAIL("byte %zu of %s %d is %#04x, and %#04x in the model", position + i, what, number,
         actual[i], expected[i]);
}

static void compare_region(int slot) {
    const struct pin *pin = &pins[slot];
    if (pin->length)
        pinner->read(slot, 0, transit, pin->length);
    for (size_t done = 0, chunk; done < pin->length; done += chunk) {
        chunk = MIN(pin->length - done, page - (pin->start + done) % page);
        compare(transit + done, pinned_byte(pin, done), chunk, "region", slot, done);
    }
}

static void step_read(void) {
    int slot = random_below(PIN_SLOTS);
    if (!pins[slot].length)
        return;
    record("read region %d", slot);
    compare_region(slot);
}

static void compare_place(int place) {
    uint8_t *bytes = address_of(place);
    note("comparing page %d", place);
    CHECK_EQ(is_mapped(bytes), places[place].page != NULL);
    CHECK_EQ(may_read(bytes), allows(place, PROT_READ));
    CHECK_EQ(may_write(bytes), allows(place, READ_WRITE));
    if (allows(place, PROT_READ))
        compare(bytes, places[place].page, page, "page", place, 0);
}

static void compare_places(void) {
    for (int place = 0; place < PLACES; place++)
        compare_place(place);
}

/* Seldom all, because looking faults pages in, and untouched ones must be tried too. */
static void step_load(void) {
    struct span span = random_span();
    record("load %d+%d", span.first, span.count);
    FOR_EACH_PLACE(i, span)
        compare_place(i);
}

static void step_fork(void) {
    record("fork a child that loads every page and overwrites the private ones");
    pid_t child = fork_bound();
    if (child == 0) {
        compare_places();
        for (int place = 0; place < PLACES; place++)
            if (allows(place, READ_WRITE) && !places[place].is_shared)
                wipe(address_of(place), page);
        _exit(0);
    }
    expect_clean_exit(child);
}

static void take_step(void) {
    static const struct {
        void (*take)(void);
        unsigned weight;
    } steps[] = {
        {step_register_or_deregister, 22},
        {step_map_private, 8},
        {step_map_shared, 3},
        {step_unmap, 4},
        {step_discard, 5},
        {step_protect, 5},
        {step_move, 6},
        {step_resize, 4},
        {step_store, 12},
        {step_load, 6},
        {step_write, 13},
        {step_read, 10},
        {step_fork, 2},
    };
    unsigned total = 0;
    FOR_EACH(step, steps)
        total += step->weight;
    unsigned drawn = random_below(total);
    FOR_EACH(step, steps) {
        if (drawn < step->weight)
            return step->take();
        drawn -= step->weight;
    }
}

static void run_sequence(void) {
    steps_taken = pages_used = 0;
    file = memory_file(FILE_PAGES * page);
    for (int i = 0; i < FILE_PAGES; i++)
        wipe(new_page(), page);
    map_private((struct span){0, PLACES});
    while (steps_taken < STEPS)
        take_step();

    compare_places();
    for (int slot = 0; slot < PIN_SLOTS; slot++) {
        compare_region(slot);
        if (pins[slot].length)
            deregister(slot);
    }
    compare_places();
    CHECK_EQ(pread(file, transit, FILE_PAGES * page, 0), FILE_PAGES * page);
    compare(transit, store, FILE_PAGES * page, "file", 0, 0);
    OK(close(file));
}

void compare_with_model(const struct pinner *chosen) {
    pinner = chosen;
    page = page_size();
    arena = map_secluded(PLACES * page);
    store = map_untouched(MOST_PAGES * page);
    transit = map_untouched(PLACES * page);
    on_failure(print_history);
    CHECK(signal(SIGSEGV, report_fault) != SIG_ERR && signal(SIGBUS, report_fault) != SIG_ERR);
    for (int sequence = 0; sequence < SEQUENCES; sequence++)
        run_sequence();
}
