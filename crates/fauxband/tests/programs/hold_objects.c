/*
 * Usage: hold_objects REGIONS
 *
 * Makes one object of each kind, three QPs and so many regions, prints its pid and the QPs'
 * numbers, and waits to be killed.
 */
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MUST(made) ({ __typeof__(made) it = (made); if (!it) err(1, #made); it; })

static void bring_up(struct ibv_qp *qp, uint32_t peer)
{
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer, .rq_psn = 1234, .sq_psn = 5678,
		.ah_attr = { .dlid = 1, .port_num = 1 },
	};

	MUST(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			    IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

int main(int argc, char **argv)
{
	static char memory[3000];
	struct ibv_context *context = MUST(ibv_open_device(MUST(ibv_get_device_list(NULL))[0]));
	struct ibv_pd *pd = MUST(ibv_alloc_pd(context));
	struct ibv_cq *cq = MUST(ibv_create_cq(context, 100, NULL, NULL, 0));
	struct ibv_srq_init_attr shared = { .attr = { .max_wr = 4, .max_sge = 1 } };
	struct ibv_qp_init_attr shape = {
		.send_cq = cq, .recv_cq = cq, .srq = MUST(ibv_create_srq(pd, &shared)),
		.cap = { .max_send_wr = 4, .max_send_sge = 1 }, .qp_type = IBV_QPT_RC,
	};
	struct ibv_qp *connected = MUST(ibv_create_qp(pd, &shape));
	struct ibv_qp *fresh = MUST(ibv_create_qp(pd, &shape));
	struct ibv_qp *datagram;

	shape.qp_type = IBV_QPT_UD;
	shape.srq = NULL;
	datagram = MUST(ibv_create_qp(pd, &shape));
	bring_up(connected, fresh->qp_num);
	for (int left = argc > 1 ? atoi(argv[1]) : 0; left > 0; left--)
		MUST(ibv_reg_mr(pd, memory, sizeof(memory), 0));
	printf("%d %u %u %u\nready\n", getpid(), connected->qp_num, fresh->qp_num, datagram->qp_num);
	fflush(stdout);
	pause();
}
