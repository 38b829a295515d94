/* Regions, windows and device memory. */
#include "fixture.h"

void memory_that_cannot_serve_is_a_fault(void)
{
	struct node *node = open_node();
	char *read_only = map(SIZE, PROT_READ), *holed = map(SIZE, PROT_READ | PROT_WRITE);
	munmap(holed + SIZE / 2, 4096);
	REFUSED(ibv_reg_mr(node->pd, holed, SIZE, 0), EFAULT);
	REFUSED(ibv_reg_mr(node->pd, map(SIZE, PROT_NONE), SIZE, 0), EFAULT);
	REFUSED(ibv_reg_mr(node->pd, read_only, SIZE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	CHECK(ibv_reg_mr(node->pd, read_only, SIZE, IBV_ACCESS_REMOTE_READ));
}

static void reach_unmapped(int access)
{
	for (int read = 0; read < 2; read++) {
		PAIR(a, b);
		enum ibv_wr_opcode opcode = read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
		char *memory = map(SIZE, PROT_READ | PROT_WRITE);
		struct ibv_mr *mr = ibv_reg_mr(b->pd, memory, SIZE, access);
		CHECK(mr);
		EQUAL(reach(a, opcode, memory, mr->rkey), IBV_WC_SUCCESS);
		/* Unlike munmap, this keeps the next mapping from taking the address. */
		CHECK(mmap(memory, SIZE, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == memory);
		enum ibv_wc_status status = reach(a, opcode, memory, mr->rkey);
		CHECK(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_OP_ERR);
	}
}

void an_unmapped_on_demand_region_fails_the_request(void)
{
	reach_unmapped(ALL_ACCESS | IBV_ACCESS_ON_DEMAND);
}

void an_unmapped_guarded_region_fails_the_request(void)
{
	setenv("URXE_GUARD_MEMORY", "1", 1);
	reach_unmapped(ALL_ACCESS);
}

void a_region_answers_at_its_iova_until_deregistered(void)
{
	PAIR(a, b);
	char *iova = (char *)0x100000;
	struct ibv_mr *mr = ibv_reg_mr_iova(b->pd, b->memory, SIZE, (uintptr_t)iova, ALL_ACCESS);
	CHECK(mr);
	uint32_t rkey = mr->rkey;
	a->memory[0] = 1;
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, iova + 100, rkey), IBV_WC_SUCCESS);
	EQUAL(ibv_dereg_mr(mr), 0);
	a->memory[0] = 2;
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, iova + 100, rkey), IBV_WC_REM_ACCESS_ERR);
	EQUAL(b->memory[100], 1);
}

void a_bound_window_keeps_its_region(void)
{
	PAIR(a, b);
	struct ibv_mw *mw = ibv_alloc_mw(b->pd, IBV_MW_TYPE_1);
	CHECK(mw);
	struct ibv_mw_bind bind = { 7, IBV_SEND_SIGNALED, { b->mr, (uintptr_t)b->memory, 64, IBV_ACCESS_REMOTE_READ } };
	EQUAL(ibv_bind_mw(b->qp, mw, &bind), 0);
	EQUAL(success(b).opcode, IBV_WC_BIND_MW);
	EQUAL(reach(a, IBV_WR_RDMA_READ, b->memory, mw->rkey), IBV_WC_SUCCESS);
	EQUAL(ibv_dereg_mr(b->mr), EBUSY);
	EQUAL(reach(a, IBV_WR_RDMA_READ, b->memory + 1, mw->rkey), IBV_WC_REM_ACCESS_ERR);
	EQUAL(ibv_dealloc_mw(mw), 0);
	close_node(b);
}

void device_memory_is_reached_from_zero(void)
{
	PAIR(a, b);
	struct ibv_dm *dm = ibv_alloc_dm(b->context, &(struct ibv_alloc_dm_attr){ .length = 256 });
	CHECK(dm);
	struct ibv_mr *mr = ibv_reg_dm_mr(b->pd, dm, 128, 128, ALL_ACCESS | IBV_ACCESS_ZERO_BASED);
	CHECK(mr);
	EQUAL(ibv_memcpy_to_dm(dm, 128, "aligned", 8), 0);
	EQUAL(ibv_memcpy_to_dm(dm, 252, "aligned", 8), EFAULT);
	EQUAL(reach(a, IBV_WR_RDMA_READ, 0, mr->rkey), IBV_WC_SUCCESS);
	CHECK(!strcmp(a->memory, "aligned"));
	EQUAL(ibv_free_dm(dm), EBUSY);
	EQUAL(ibv_dereg_mr(mr), 0);
	EQUAL(ibv_free_dm(dm), 0);
}
