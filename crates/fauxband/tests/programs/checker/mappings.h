/* Making mappings of every kind, and asking the kernel about them. */
#pragma once

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define MAPPED(call) ((uint8_t *)SUCCEEDED(call, #call, != MAP_FAILED))

/* Far from where the kernel places mappings, so that a hole made there stays a hole. */
uint8_t *map_secluded(size_t length);
/* Unlike map_pages, it leaves the pages as the kernel gives them. */
uint8_t *map_untouched(size_t length);
uint8_t *map_file(int file, size_t length, int protection, int flags);
uint8_t *page_of(const void *byte);

/* Files that have no name, filled with GUARD. The last skips the case if there is no disk. */
int memory_file(size_t length);
int file_in(const char *directory, size_t length);
int disk_file(size_t length);

bool is_mapped(const void *byte);
bool may_read(const void *byte);
bool may_write(void *byte);
size_t resident_pages(void *bytes, size_t length);
/* A field of a file in /proc, such as "VmLck" of "/proc/self/status". */
size_t kibibytes_in(const char *path, const char *field);

/* Also drops CAP_IPC_LOCK, which would lift the limit. */
void limit_locked_memory(size_t bytes);
