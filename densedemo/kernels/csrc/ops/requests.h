// Describes the tensors of a lookup's requests as the core's features.
//
// A request is one feature, or several that are packed. Packed ones have as many bags each. Their keys,
// positions and rows lie one feature after another, and their vectors side by side.
#pragma once

#include "../common/segments.h"
#include "invocation.h"

namespace densedemo {

// What an op's attributes say of its requests.
struct RequestLayout {
  struct Part {
    int request;
    int64_t table, bag_size;
    int64_t first_key;  // for each sample
    int64_t first_column;
  };
  struct Whole {
    int64_t parts, keys_per_sample, width;  // a ragged request has no keys per sample
  };

  RequestLayout(const std::vector<int64_t>& parts_of, const std::vector<int64_t>& table_of,
                const std::vector<int64_t>& bag_sizes, const std::vector<int64_t>& widths) {
    for (int64_t count : parts_of) {
      Whole whole{count, 0, 0};
      for (int64_t i = 0; i < count; ++i) {
        const size_t f = parts.size();
        if (f >= table_of.size() || f >= bag_sizes.size() || uint64_t(table_of[f]) >= widths.size()) return;
        if (bag_sizes[f] < (count > 1)) return;
        parts.push_back({int(requests.size()), table_of[f], bag_sizes[f], whole.keys_per_sample, whole.width});
        whole.keys_per_sample += bag_sizes[f];
        whole.width += widths[table_of[f]];
      }
      requests.push_back(whole);
    }
    is_sound = true;
  }

  std::vector<Part> parts;
  std::vector<Whole> requests;
  bool is_sound = false;
};

class Features {
 public:
  // `member` points to the input `name`, which has an element for each key.
  template <typename T>
  Features(const Invocation& in, const RequestLayout& layout, const char* name, T* Feature::* member)
      : in_(in), layout_(layout), all(layout.parts.size()) {
    Expect(layout.is_sound && size_t(in.Count(name)) == layout.requests.size());
    for (const RequestLayout::Whole& request : layout.requests) {
      const int64_t keys = in.Input<T>(name, int(sizes_.size())).size;
      Expect(!request.keys_per_sample || keys % request.keys_per_sample == 0);
      sizes_.push_back({keys, request.keys_per_sample ? keys / request.keys_per_sample : keys});
    }
    ForParts([&](Feature& feature, const RequestLayout::Part& part) {
      const auto [keys, bags] = sizes_[part.request];
      feature.table = part.table;
      feature.bags = bags;
      feature.bag_size = std::max<int64_t>(part.bag_size, 1);
      feature.count = bags * feature.bag_size;
    });
    Read(name, member);
  }

  // Takes the inputs `splits` and `weights`. Without this, a ragged request's keys are not pooled.
  void AddBags(const std::vector<Combiner>& combiners) {
    Expect(combiners.size() == sizes_.size());
    ForParts([&](Feature& feature, const RequestLayout::Part& part) {
      feature.combiner = combiners[part.request];
      if (layout_.requests[part.request].parts > 1) return;
      const Array<float> weights = in_.Input<float>("weights", part.request);
      Expect(!weights.size || weights.size == feature.count);
      feature.weights = weights.size ? weights.data : nullptr;
      if (part.bag_size) return;
      const Array<int64_t> splits = in_.Input<int64_t>("splits", part.request);
      Expect(splits.size > 0);
      feature.splits = splits.data;
      feature.bag_size = 0;
      feature.bags = sizes_[part.request].bags = splits.size - 1;
    });
  }

  // These two take an argument with an element for each key.
  template <typename T>
  void Read(const char* name, T* Feature::* member) {
    PointByKey(member, [&](int r) {
      const Array<T> array = in_.Input<T>(name, r);
      Expect(array.size == sizes_[r].keys);
      return array.data;
    });
  }

  template <typename T>
  void Allocate(const char* name, T* Feature::* member) {
    PointByKey(member, [&](int r) { return in_.Output<T>(name, {sizes_[r].keys}, r); });
  }

  void AllocateVectors() {
    PointByBag([&](int r) { return in_.Output<float>("vectors", {sizes_[r].bags, layout_.requests[r].width}, r); });
  }

  void ReadGradients() {
    PointByBag([&](int r) {
      const Array<float> gradient = in_.Input<float>("gradients", r);
      Expect(gradient.size == sizes_[r].bags * layout_.requests[r].width);
      return gradient.data;
    });
  }

 private:
  struct Size {
    int64_t keys, bags;
  };

  template <typename Body>
  void ForParts(Body body) {
    for (size_t f = 0; f < layout_.parts.size(); ++f) body(all[f], layout_.parts[f]);
  }

  template <typename T, typename ArrayOf>
  void PointByKey(T* Feature::* member, ArrayOf array_of) {
    T* array = nullptr;
    ForParts([&](Feature& feature, const RequestLayout::Part& part) {
      if (!part.first_column) array = array_of(part.request);
      feature.*member = array + sizes_[part.request].bags * part.first_key;
    });
  }

  template <typename ArrayOf>
  void PointByBag(ArrayOf array_of) {
    float* array = nullptr;
    ForParts([&](Feature& feature, const RequestLayout::Part& part) {
      if (!part.first_column) array = array_of(part.request);
      feature.vectors = feature.bags ? array + part.first_column : array;
      feature.pitch = layout_.requests[part.request].width;
    });
  }

  const Invocation& in_;
  const RequestLayout& layout_;
  std::vector<Size> sizes_;  // by request

 public:
  std::vector<Feature> all;
};

// An exchanged buffer's arrays; an op leaves out those that it does not use. Rows lie where their keys do.
struct Received {
  // Adds a feature for each segment that has keys. tables[i] is the table of the counts' column i, or
  // negative to leave that column out.
  void AppendTo(std::vector<Feature>& features, const Segments& segments, const int64_t* tables = nullptr) const {
    const auto at = [](auto* array, int64_t offset) { return array ? array + offset : nullptr; };
    for (const Segment& segment : segments.all) {
      const int64_t table = tables ? tables[segment.table] : segment.table;
      if (!segment.size.words || table < 0) continue;
      Feature& feature = features.emplace_back();
      feature.table = table;
      feature.count = segment.size.keys();
      feature.bags = segment.size.vectors;
      feature.keys = words + segment.first_word;
      feature.splits = segment.size.is_pooled() ? feature.keys + feature.count : nullptr;
      feature.bag_size = feature.distinct = !feature.splits;
      feature.found = at(found, segment.first_word);
      feature.rows = at(rows, segment.first_word);
      feature.vectors = at(vectors, segment.first_float);
    }
  }

  const int64_t *words, *found;
  int64_t* rows;
  float* vectors;
};

}  // namespace densedemo
