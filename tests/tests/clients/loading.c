/* A program that is not linked with the RDMA libraries, and loads them itself. */
#include "fixture.h"

#include <rdma/rdma_cma.h>

/* With no version it is dlsym. */
static void *find(void *library, const char *name, const char *version)
{
	void *function = version ? dlvsym(library, name, version) : dlsym(library, name);
	CHECK(function && !dlerror());
	return function;
}

#define CALL(library, version, name, ...) ((typeof(&name))find(library, #name, version))(__VA_ARGS__)

static void *load(const char *name, int flags)
{
	void *library = dlopen(name, RTLD_NOW | flags);
	CHECK(library);
	return library;
}

static void use_verbs(void *library, const char *version)
{
	int count;
	struct ibv_device **devices = CALL(library, version, ibv_get_device_list, &count);
	CHECK(devices && count == 1);
	CHECK(!strcmp(CALL(library, version, ibv_get_device_name, devices[0]), "rxe0"));
	struct ibv_context *context = CALL(library, version, ibv_open_device, devices[0]);
	struct ibv_pd *pd = CALL(library, version, ibv_alloc_pd, context);
	CHECK(pd && pd->context == context);
	CHECK(!strcmp(CALL(library, version, ibv_wc_status_str, IBV_WC_SUCCESS), "success"));
	EQUAL(CALL(library, version, ibv_dealloc_pd, pd), 0);
	EQUAL(CALL(library, version, ibv_close_device, context), 0);
	CALL(library, version, ibv_free_device_list, devices);
}

void libibverbs_gives_the_device(void)
{
	const char *names[] = { "libibverbs.so", "libibverbs.so.1", "libmlx5.so.1", "libefa.so.1" };
	for (int i = 0; i < 4; i++) {
		void *library = load(names[i], RTLD_LOCAL);
		use_verbs(library, NULL);
		use_verbs(library, "IBVERBS_1.1");
		EQUAL(dlclose(library), 0);
	}
	load("libibverbs.so.1", RTLD_GLOBAL);
	use_verbs(RTLD_DEFAULT, "IBVERBS_1.1");
	use_verbs(RTLD_NEXT, "IBVERBS_1.1");
}

void librdmacm_gives_the_device(void)
{
	const char *names[] = { "librdmacm.so", "librdmacm.so.1" }, *versions[] = { NULL, "RDMACM_1.0" };
	for (int i = 0; i < 4; i++) {
		void *library = load(names[i / 2], RTLD_LOCAL);
		const char *version = versions[i % 2];
		struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
		struct rdma_cm_id *id;
		EQUAL(CALL(library, version, rdma_create_id, NULL, &id, NULL, RDMA_PS_TCP), 0);
		EQUAL(CALL(library, version, rdma_bind_addr, id, (struct sockaddr *)&address), 0);
		CHECK(!strcmp(id->verbs->device->name, "rxe0"));
		EQUAL(CALL(library, version, rdma_destroy_id, id), 0);
		EQUAL(dlclose(library), 0);
	}
}

void a_vendors_library_disowns_the_device(void)
{
	void *mlx5 = load("libmlx5.so.1", RTLD_LOCAL), *efa = load("libefa.so.1", RTLD_LOCAL);
	struct ibv_device **devices = CALL(mlx5, NULL, ibv_get_device_list, NULL);
	struct ibv_context *context = CALL(efa, NULL, ibv_open_device, devices[0]);
	CHECK(!((_Bool (*)(struct ibv_device *))find(mlx5, "mlx5dv_is_supported", NULL))(devices[0]));
	char attributes[256] = { 0 };
	int (*query)(struct ibv_context *, void *, uint32_t) = find(efa, "efadv_query_device", NULL);
	EQUAL(query(context, attributes, sizeof(attributes)), EOPNOTSUPP);
	EQUAL(CALL(efa, NULL, ibv_close_device, context), 0);
	CALL(mlx5, NULL, ibv_free_device_list, devices);
}

void a_failed_look_up_still_fails(void)
{
	void *verbs = load("libibverbs.so.1", RTLD_LOCAL), *maths = load("libm.so.6", RTLD_LOCAL);
	CHECK(!dlsym(verbs, "ibv_nothing") && strstr(dlerror(), "ibv_nothing"));
	CHECK(!dlvsym(verbs, "ibv_alloc_pd", "IBVERBS_0.9") && strstr(dlerror(), "IBVERBS_0.9"));
	CHECK(!dlsym(maths, "ibv_alloc_pd") && dlerror());
}

/* See plugin.c. */
void other_libraries_keep_their_own_view(void)
{
	void *plugin = load("./plugin", RTLD_LOCAL);
	((void (*)(void))find(plugin, "look_around", NULL))();
	EQUAL(((int (*)(void))find(plugin, "ibv_fork_init", NULL))(), 42);
}
