/*
 * What Linux does with long-term pins (pin_user_pages with FOLL_LONGTERM, in mm/gup.c):
 *
 * - A pin holds a page, not an address. Unmapping, discarding, moving or protecting the address
 *   changes page tables only, so the holder goes on reaching the page.
 * - Taking a pin needs every page mapped and readable, and writable if the pin is. ib_umem_get
 *   does not pass FOLL_FORCE, so check_vma_flags refuses the rest with EFAULT.
 * - Even a read-only pin first gives a private mapping a page of its own (gup_must_unshare), so
 *   later stores at the address are seen through it.
 * - fork copies a pinned private page for the child at once (copy_present_page in mm/memory.c),
 *   so the parent never parts from its pins by copy-on-write.
 */
#pragma once

#include "dma.h"

/* Whatever takes the pins and reaches through them. A slot holds one pin at a time. */
struct pinner {
    bool pins_read_only;
    /* Returns false, and sets errno, if it is refused. */
    bool (*pin)(int slot, uint8_t *bytes, size_t length, bool is_writable);
    void (*unpin)(int slot);
    void (*write)(int slot, size_t offset, const uint8_t *bytes, size_t length);
    void (*read)(int slot, size_t offset, uint8_t *bytes, size_t length);
};

enum { PIN_SLOTS = 6 };

/* Takes random steps, and fails with a list of them where memory differs from the model. */
void compare_with_model(const struct pinner *pinner);
