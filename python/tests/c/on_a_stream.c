// For a driver that runs nothing and has little memory. It prints the status of each step.

#include <skinnygemm.h>
#include <stdio.h>

static _Alignas(256) char blocks[8][1 << 16];
static int taken;
static uint16_t zeros[1024 * 1024], results[16];

static void *allocate(void *context, size_t bytes, sg_device device, void *stream) {
  printf("%s takes on %d:%d, %zu\n", (char *)context, device.device_type, device.device_id, (size_t)stream);
  return taken < 8 && bytes <= sizeof *blocks ? blocks[taken++] : NULL;
}

static void release(void *context, void *address, size_t bytes, sg_device device, void *stream) {
  size_t offset = (size_t)address - (size_t)blocks;
  int is_ours = offset % sizeof *blocks == 0 && offset / sizeof *blocks < taken;
  printf("%s gives %s, %zu\n", (char *)context, is_ours ? "it back" : "another", (size_t)stream);
}

int main(void) {
  const sg_device cpu = {SG_CPU, 0}, gpu = {SG_CUDA, 0};
  sg_weight *on_cpu, *weight;
  for (int64_t rows = 1024; rows >= 16; rows /= 64) {
    sg_weight_quantize(&(sg_tensor){zeros, cpu, 2, SG_F16, (int64_t[]){rows, 1024}}, "int4", &on_cpu);
    printf("%d\n", sg_weight_to_device(on_cpu, gpu, &weight));
    sg_weight_free(on_cpu);
  }
  // No kernel quantizes an x of f32 itself, so the call needs scratch memory.
  sg_tensor x = {zeros, gpu, 1, SG_F32, (int64_t[]){1024}}, out = {results, gpu, 1, SG_F16, (int64_t[]){16}};
  sg_tensor number = {&(float){2}, cpu, 0, SG_F32};
  sg_linear_args args = {sizeof args, .x = &x, .weight = weight, .out = &out, .out_scale = &number, .quantize_x = "int8"};
  sg_options options = {sizeof options, (void *)77, allocate, release, "pool"};
  printf("%d\n", sg_linear(&args, &options));
  puts(sg_last_error());
}
