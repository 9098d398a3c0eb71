// A request that every member has submitted, beside what the others asked for.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "request/rank_set.h"
#include "request/request.h"

namespace hvd {

// What some ranks asked for under a name.
struct Announcement {
  Signature signature;
  RankSet ranks;
};

struct Task {
  RequestPtr request;
  std::vector<Announcement> announcements;  // none if every rank's signature is the request's

  // The same on every rank, so all can cut a list of tasks at the same places.
  const Signature& common() const {
    return announcements.empty() ? request->signature : announcements[0].signature;
  }

  template <class Predicate>
  bool on_any_rank(Predicate holds) const {
    if (announcements.empty()) return std::invoke(holds, request->signature);
    return std::ranges::any_of(announcements, holds, &Announcement::signature);
  }

  // The length of a tensor's dimension 0 on each rank; zero on one that has joined.
  PerRank<std::size_t> rows_by_rank(std::size_t tensor, int size) const {
    PerRank<std::size_t> rows(size, announcements.empty() ? common().tensors[tensor].rows() : 0);
    for (const auto& [signature, ranks] : announcements) {
      for (const int rank : ranks.list()) rows[rank] = signature.tensors[tensor].rows();
    }
    return rows;
  }
};

// Calls visit(task, index) for each tensor that lies there and still needs its collective.
template <class Visitor>
void for_each_tensor(std::span<const Task> tasks, bool on_device, Visitor visit) {
  for (const Task& task : tasks) {
    const Request& request = *task.request;
    for (std::size_t i = 0; i < request.operands.size() && !request.error; ++i) {
      if (request.signature.tensors[i].on_device == on_device) visit(task, i);
    }
  }
}

inline bool uses_device(std::span<const Task> tasks) {
  return std::ranges::any_of(tasks, &Signature::uses_device, &Task::common);
}

}  // namespace hvd
