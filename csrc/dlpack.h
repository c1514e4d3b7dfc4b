// The parts of the DLPack 1 ABI through which torch shows a tensor's address, dtype and strides.
#pragma once

#include <cstdint>

struct DlTensor {
  static constexpr int32_t kCpu = 1;
  static constexpr uint8_t kFloat = 2, kBfloat = 4;

  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct DlExchange {
  uint32_t major, minor;
  void *previous, *allocate, *managed_from_object, *managed_to_object;
  int (*view)(void* object, DlTensor* out);
};
