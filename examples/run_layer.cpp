// Opens a checkpoint, and prints what its first quantized layer makes of a row of ones.

#include <bitkiln/bitkiln.hpp>
#include <iomanip>
#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: " << argv[0] << " CHECKPOINT\n";
    return 2;
  }
  const bitkiln::Checkpoint checkpoint(argv[1]);
  const std::string module = checkpoint.modules().at(0);
  const bitkiln::Linear layer(checkpoint.weight(module));

  const std::vector<float> x(layer.in_features(), 1);
  std::vector<float> y(layer.out_features());
  layer.forward({x.data(), BITKILN_FLOAT32, {layer.in_features()}},
                {y.data(), BITKILN_FLOAT32, {layer.out_features()}});
  std::cout << module << ": y[0] = " << std::setprecision(3) << y[0] << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
