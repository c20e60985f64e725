/* Earns one refusal and one failed completion, for --explain to explain. Prints only its pid. */
#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

enum { PORT = 1, QKEY = 0x1111 };

static void register_unmapped_memory(struct ibv_pd *pd)
{
	void *below_any_mapping = (void *)4096;

	REQUIRE(!ibv_reg_mr(pd, below_any_mapping, 4096, IBV_ACCESS_LOCAL_WRITE));
	REQUIRE(errno == EFAULT);
}

static struct ibv_qp *ready_datagram_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_UD, .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 },
	};
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = QKEY };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	REQUIRE(qp);
	REQUIRE(!ibv_modify_qp(qp, &attr,
			       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return qp;
}

static void send_with_unknown_lkey(struct ibv_pd *pd)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 4, NULL, NULL, 0);
	struct ibv_ah *ah = ibv_create_ah(pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = PORT });
	struct ibv_wc completion;
	char payload[64] = "";
	int polled;

	REQUIRE(cq && ah);
	struct ibv_qp *qp = ready_datagram_qp(pd, cq);
	struct ibv_sge piece = { (uintptr_t)payload, sizeof(payload), 0xbad00 };
	struct ibv_send_wr *rejected, request = {
		.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
		.sg_list = &piece, .num_sge = 1, .wr.ud = { ah, qp->qp_num, QKEY },
	};

	REQUIRE(!ibv_post_send(qp, &request, &rejected));
	while (!(polled = ibv_poll_cq(cq, 1, &completion)))
		;
	REQUIRE(polled == 1 && completion.status == IBV_WC_LOC_PROT_ERR);
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	REQUIRE(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	REQUIRE(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	REQUIRE(pd);

	register_unmapped_memory(pd);
	send_with_unknown_lkey(pd);
	printf("%d\n", getpid());
	return 0;
}
