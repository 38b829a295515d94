/* What only the headers of a current rdma-core offer. */
#include "fixture.h"

void a_flush_completes_on_a_region_that_allows_it(void)
{
	struct node *a = open_node(), *b = node_with(IBV_QPT_RC);
	struct ibv_qp_init_attr_ex attributes = qp_attributes(a, IBV_QPT_RC);
	attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	attributes.send_ops_flags = IBV_QP_EX_WITH_FLUSH;
	create_qp(a, attributes);
	join(a, b);
	struct ibv_qp_attr rights = { .qp_access_flags = ALL_ACCESS | IBV_ACCESS_FLUSH_GLOBAL };
	EQUAL(ibv_modify_qp(b->qp, &rights, IBV_QP_ACCESS_FLAGS), 0);
	struct ibv_mr *allowed = ibv_reg_mr(b->pd, b->memory, SIZE, ALL_ACCESS | IBV_ACCESS_FLUSH_GLOBAL);
	CHECK(allowed);

	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a->qp);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_flush(qp, allowed->rkey, (uintptr_t)b->memory, 64, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
	ibv_wr_flush(qp, allowed->rkey, (uintptr_t)b->memory, 0, IBV_FLUSH_GLOBAL, IBV_FLUSH_MR);
	ibv_wr_flush(qp, b->mr->rkey, (uintptr_t)b->memory, 64, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
	EQUAL(ibv_wr_complete(qp), 0);
	EQUAL(success(a).opcode, IBV_WC_FLUSH);
	EQUAL(success(a).opcode, IBV_WC_FLUSH);
	EQUAL(completion(a).status, IBV_WC_REM_ACCESS_ERR);
}

void a_region_is_registered_from_attributes(void)
{
	PAIR(a, b);
	struct ibv_mr_init_attr attributes = {
		.length = SIZE, .access = ALL_ACCESS, .comp_mask = IBV_REG_MR_MASK_ADDR, .addr = b->memory,
	};
	struct ibv_mr *mr = ibv_reg_mr_ex(b->pd, &attributes);
	CHECK(mr);
	b->memory[63] = 7;
	EQUAL(reach(a, IBV_WR_RDMA_READ, b->memory, mr->rkey), IBV_WC_SUCCESS);
	EQUAL(a->memory[63], 7);
}

void a_buffer_is_registered_within_its_bounds_and_domain(void)
{
	PAIR(a, b);
	struct ibv_buf *buf;
	char *memory = ibv_alloc_buf(b->pd, 128, &buf);
	CHECK(memory);
	REFUSED(ibv_reg_buf_mr(b->pd, buf, memory + 65, 64, ALL_ACCESS), EINVAL);
	REFUSED(ibv_reg_buf_mr(a->pd, buf, memory, 64, ALL_ACCESS), EINVAL);
	CHECK(ibv_export_buf_dmabuf_fd(buf) == -1 && errno == ENODATA);
	struct ibv_mr_init_attr attributes = {
		.length = 64, .access = ALL_ACCESS, .comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF,
		.addr = memory + 64, .buf = buf,
	};
	struct ibv_mr *mr = ibv_reg_mr_ex(b->pd, &attributes);
	CHECK(mr);
	a->memory[63] = 7;
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, memory + 64, mr->rkey), IBV_WC_SUCCESS);
	EQUAL(memory[127], 7);
	EQUAL(ibv_dereg_mr(mr), 0);
	ibv_free_buf(buf);
}
