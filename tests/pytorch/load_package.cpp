// Usage: load_package PACKAGE BATCH. Prints the first output for an image of ones, as a program without Python gets it.
#include <ATen/ops/ones.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>

int main(int, char** arguments) {
    torch::inductor::AOTIModelPackageLoader model(arguments[1]);
    const at::Tensor y = model.run({at::ones({std::atoi(arguments[2]), 4, 6, 10})})[0].contiguous();
    for (int64_t index = 0; index < y.numel(); ++index) std::printf("%.9g\n", y.const_data_ptr<float>()[index]);
}
