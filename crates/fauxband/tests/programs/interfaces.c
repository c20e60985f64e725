// Prints what the C library and the ioctls say of the interface argv[1], after setting its MTU to
// argv[2] if that is given.
#include <arpa/inet.h>
#include <assert.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netpacket/packet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

static const char *name;
static int sock;

static struct ifreq ask(unsigned long request, int value)
{
	struct ifreq asked = {.ifr_mtu = value};
	strcpy(asked.ifr_name, name);
	if (ioctl(sock, request, &asked)) {
		perror("ioctl");
		exit(1);
	}
	return asked;
}

static const char *dotted(struct sockaddr address)
{
	return inet_ntoa(((struct sockaddr_in *)&address)->sin_addr);
}

static void print_entry(const struct ifaddrs *entry)
{
	char text[INET6_ADDRSTRLEN];
	const struct sockaddr_ll *link = (void *)entry->ifa_addr;
	const struct sockaddr_in6 *six = (void *)entry->ifa_addr;
	switch (entry->ifa_addr->sa_family) {
	case AF_PACKET:
		assert(link->sll_hatype == ask(SIOCGIFHWADDR, 0).ifr_hwaddr.sa_family);
		assert(!memcmp(link->sll_addr, ask(SIOCGIFHWADDR, 0).ifr_hwaddr.sa_data, 6));
		assert((short)entry->ifa_flags == ask(SIOCGIFFLAGS, 0).ifr_flags);
		printf("%d\n", link->sll_ifindex);
		for (int at = 0; at < link->sll_halen; at++)
			printf("%02x%c", ((unsigned char *)link)[12 + at], at + 1 < link->sll_halen ? ':' : '\n');
		break;
	case AF_INET:
		assert(!memcmp(entry->ifa_addr->sa_data, ask(SIOCGIFADDR, 0).ifr_addr.sa_data, 6));
		assert(!memcmp(entry->ifa_netmask->sa_data, ask(SIOCGIFNETMASK, 0).ifr_addr.sa_data, 6));
		printf("%s/", dotted(*entry->ifa_addr));
		puts(dotted(*entry->ifa_netmask));
		break;
	case AF_INET6:
		assert(six->sin6_scope_id == if_nametoindex(name));
		puts(inet_ntop(AF_INET6, &six->sin6_addr, text, sizeof text));
	}
}

static void check_lists(void)
{
	char found[IF_NAMESIZE];
	unsigned index = if_nametoindex(name), listed = 0;
	assert((int)index == ask(SIOCGIFINDEX, 0).ifr_ifindex);
	assert(!strcmp(if_indextoname(index, found), name));

	struct if_nameindex *names = if_nameindex();
	assert(!strcmp(names->if_name, "lo"));
	for (struct if_nameindex *it = names; it->if_index; it++)
		listed += it->if_index == index && !strcmp(it->if_name, name);
	if_freenameindex(names);

	struct ifconf list = {0};
	assert(!ioctl(sock, SIOCGIFCONF, &list));
	list.ifc_buf = malloc(list.ifc_len);
	assert(!ioctl(sock, SIOCGIFCONF, &list));
	for (size_t at = 0; at < list.ifc_len / sizeof *list.ifc_req; at++)
		listed += !strcmp(list.ifc_req[at].ifr_name, name);
	free(list.ifc_buf);
	assert(listed == 2);
}

int main(int argc, char **argv)
{
	name = argv[1];
	sock = socket(AF_INET, SOCK_DGRAM, 0);
	if (argc > 2)
		ask(SIOCSIFMTU, atoi(argv[2]));
	check_lists();

	struct ifaddrs *all;
	assert(!getifaddrs(&all) && !strcmp(all->ifa_name, "lo"));
	for (struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
		if (!strcmp(entry->ifa_name, name))
			print_entry(entry);
	freeifaddrs(all);
	printf("%d\n", ask(SIOCGIFMTU, 0).ifr_mtu);
}
