/*
 * Usage: connections COUNT [SERVER_ADDRESS]
 *
 * Makes COUNT rdma_cm connections one after another, keeps them all, and then ends them. The
 * server prints a line once it listens. The client prints the microseconds to make one and to
 * end one.
 */
#include <arpa/inet.h>
#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MUST(action) ((action) ? (void)0 : err(1, "%s", #action))

enum { PORT = 7000, TIMEOUT_MILLISECONDS = 10000 };

static struct rdma_event_channel *channel;
static struct ibv_cq *cq;

static double microseconds(void)
{
	struct timespec now;

	MUST(!clock_gettime(CLOCK_MONOTONIC, &now));
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static struct rdma_cm_id *expect(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	MUST(!rdma_get_cm_event(channel, &event));
	if (event->event != type)
		errx(1, "%s came instead of %s", rdma_event_str(event->event), rdma_event_str(type));
	struct rdma_cm_id *id = event->id;
	MUST(!rdma_ack_cm_event(event));
	return id;
}

static void add_qp(struct rdma_cm_id *id)
{
	MUST(cq || (cq = ibv_create_cq(id->verbs, 1, NULL, NULL, 0)));
	struct ibv_qp_init_attr shape = {
		.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	MUST(!rdma_create_qp(id, NULL, &shape));
}

static void destroy_when_disconnected(void)
{
	struct rdma_cm_id *id = expect(RDMA_CM_EVENT_DISCONNECTED);

	rdma_destroy_qp(id);
	MUST(!rdma_destroy_id(id));
}

static void serve(struct sockaddr *address, long count)
{
	struct rdma_cm_id *id;

	MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(id, address) && !rdma_listen(id, 0));
	MUST(puts("listening") >= 0 && !fflush(stdout));
	for (long made = 0; made < count; made++) {
		add_qp(id = expect(RDMA_CM_EVENT_CONNECT_REQUEST));
		MUST(!rdma_accept(id, NULL));
		expect(RDMA_CM_EVENT_ESTABLISHED);
	}
	while (count--)
		destroy_when_disconnected();
}

static void connect_to(struct sockaddr *address, long count)
{
	struct rdma_cm_id **ids = calloc(count, sizeof(*ids));
	double start = microseconds();

	MUST(ids);
	for (struct rdma_cm_id **id = ids; id < ids + count; id++) {
		MUST(!rdma_create_id(channel, id, NULL, RDMA_PS_TCP));
		MUST(!rdma_resolve_addr(*id, NULL, address, TIMEOUT_MILLISECONDS));
		MUST(!rdma_resolve_route(expect(RDMA_CM_EVENT_ADDR_RESOLVED), TIMEOUT_MILLISECONDS));
		add_qp(expect(RDMA_CM_EVENT_ROUTE_RESOLVED));
		MUST(!rdma_connect(*id, NULL));
		expect(RDMA_CM_EVENT_ESTABLISHED);
	}
	double made = microseconds();
	for (struct rdma_cm_id **id = ids; id < ids + count; id++) {
		MUST(!rdma_disconnect(*id));
		destroy_when_disconnected();
	}
	printf("%f %f\n", (made - start) / count, (microseconds() - made) / count);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};

	MUST(argc == 2 || (argc == 3 && inet_aton(argv[2], &address.sin_addr)));
	MUST(channel = rdma_create_event_channel());
	(argc == 2 ? serve : connect_to)((struct sockaddr *)&address, atol(argv[1]));
}
