/* Finds and opens the devices as NCCL does: by dlopen and dlvsym, without linking libibverbs. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <glob.h>
#include <infiniband/verbs.h>
#include <stdio.h>

static void *library;

static void *find(const char *name, const char *version)
{
	void *function = dlvsym(library, name, version);

	if (!function)
		errx(1, "%s", dlerror());
	return function;
}

#define CALL(name, version) ((__typeof__(&name))find(#name, "IBVERBS_" version))

int main(void)
{
	struct ibv_device_attr attributes;
	struct ibv_device **device;
	glob_t ports;

	library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
	if (!library)
		errx(1, "%s", dlerror());
	for (device = CALL(ibv_get_device_list, "1.1")(NULL); device && *device; device++) {
		struct ibv_context *context = CALL(ibv_open_device, "1.1")(*device);

		if (!context || CALL(ibv_query_device, "1.1")(context, &attributes))
			err(1, "opening %s", (*device)->name);
		/* Without netlink the index is -1. */
		printf("%s index %d part %u\n", (*device)->name,
		       CALL(ibv_get_device_index, "1.9")(*device), attributes.vendor_part_id);
	}
	if (glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &ports))
		errx(1, "glob finds no port");
	for (size_t i = 0; i < ports.gl_pathc; i++)
		puts(ports.gl_pathv[i]);
	return 0;
}
