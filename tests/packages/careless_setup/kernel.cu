__global__ void careless_kernel(float* x) { *x += 1; }
