/* More regions than a process may have mappings or descriptors. It takes too long to run often. */
#include "checker.h"

#include "dma.h"

/* Were each scattered region a mapping of its own, they would pass vm.max_map_count. */
enum { REGIONS = 100000, SCATTERED = 40000, BYTES = 16, OWN_MAPPINGS = 2000, SAMPLE = 997 };

static uint8_t *place(uint8_t *pages, size_t index) {
    return pages + (index + MIN(index, SCATTERED)) * page_size();
}

SOLO(crowded, hundred_thousand_regions_work_and_leave_room_for_the_programs_mappings) {
    static struct ibv_mr *regions[REGIONS];
    dma_begin();
    uint8_t *pages = map_untouched((REGIONS + SCATTERED) * page_size());
    for (size_t i = 0; i < REGIONS; i++)
        regions[i] = pin_pattern(place(pages, i), BYTES, i);
    /* Neighbours differ in protection, so that they are not merged. */
    for (int i = 0; i < OWN_MAPPINGS; i++)
        map_file(-1, page_size(), i % 2 ? PROT_READ : READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    for (size_t i = 0; i < REGIONS; i += SAMPLE) {
        verify_holds(regions[i], 0, BYTES, i);
        verify_in_place(regions[i]);
    }
    for (size_t i = 0; i < REGIONS; i++) {
        unpin(regions[i]);
        take_pattern(place(pages, i), BYTES, i);
    }
}
