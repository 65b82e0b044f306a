#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "formats/containers/gguf.hpp"

namespace bitkiln {

// What llama.cpp's converter did to a model's tensors, and the model's config.
struct Architecture {
  Json config = Json::object();
  int64_t layers = 0;
  int64_t speculative_layers = 0;  // they follow the others, and are left out
  int64_t experts = 0;

  int64_t head_size = 0;
  bool interleaves_rotary_halves = false;  // within each head of q and k
  bool adds_one_to_norms = false;
  bool has_norms_after = false;     // of each branch
  bool joins_gate_and_up = false;   // and calls them ffn_up
  bool has_mixtrals_names = false;  // for its experts
  std::string_view router = "mlp.gate";

  // The gated delta rule. The converter stores one value head of each key head in turn.
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_rows = 0;  // of the queries and keys together, which come before the values

  std::set<std::string, std::less<>> tensors_in_config;  // tables that a config gives as settings
};

// Every key of the file's architecture must be one whose effect we know.
Architecture architecture_of(const Gguf& file);

}  // namespace bitkiln
