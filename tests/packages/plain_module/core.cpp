// Knows nothing of torch, and gets its flags from TorchExt::abi.
int core_abi() { return _GLIBCXX_USE_CXX11_ABI; }
long core_standard() { return __cplusplus / 100 % 100; }
