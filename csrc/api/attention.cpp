// Checks the arguments of paged attention, picks its kernels and registers it.
#include <cmath>
#include <numeric>

#include "api/attention_plan.h"
#include "api/attention_workspace.h"
#include "api/binding.h"
#include "attention/kernels.h"

namespace ebbtide::attention {
namespace {

constexpr int64_t kAny = Shape::kAny;

struct Inputs {
  const Tensor& q;

  Argument operator()(const char* name, const Tensor& tensor) const {
    return {name, tensor, q, "q"};
  }

  View<3> cache(const char* name, const Tensor& tensor, const Shape& shape) const {
    return (*this)(name, tensor)
        .typed(ScalarType::Float8_e4m3fn, "float8_e4m3fn")
        .shaped(shape)
        .aligned_rows()
        .view<3>();
  }

  View<1> scales(const char* name, const OptionalTensor& given, int64_t kv_heads) const {
    if (!given) return {};
    const Argument scales = (*this)(name, *given);
    scales.typed(ScalarType::Float, "float32");
    if (given->numel() != 1) return scales.shaped({kv_heads}).view<1>();
    return {.data = scales.data<char>()};
  }
};

// What the caller says of the longest sequence. It only chooses the kernels.
struct Longest {
  int tokens, keys;
};

// The rows in a unit of each kernel, or 0 for one that isn't launched.
struct UnitRows {
  int decode, prefill;

  bool has_queue(const Params& p) const { return prefill && p.planning == Planning::kQueue; }
};

// Prepares the schedule of a step, in units of `unit_rows` and tiles of `tile_keys`.
void schedule_steps(Params& p, Longest longest, int unit_rows, int hands_per_head, int tile_keys,
                    int split_cost, int ctas) {
  const int hands = p.kv_heads * hands_per_head;
  p.step_rows = unit_rows, p.hands_per_head = FastDivmod::of(hands_per_head);
  p.lap_rows = FastDivmod::of(unit_rows * hands_per_head);
  p.cta_group = FastDivmod::of(std::gcd(hands, ctas));
  p.cta_groups = FastDivmod::of(p.cta_group.quotient(ctas));
  p.hands_per_cta = FastDivmod::of(p.cta_group.quotient(hands));

  const bool fits_a_lap =
      lesser(longest.tokens, p.max_decode_tokens) * p.group.value <= p.lap_rows.value;
  const int most_keys = lesser(longest.keys, p.window.left + longest.tokens + tile_keys);
  const bool is_short = fits_a_lap && most_keys <= kShortDecodeTiles * tile_keys;
  p.deal = Deal::of(p.sequences * p.hands_per_cta.value, p.cta_groups.value, split_cost,
                    p.split_keys && !is_short);
  const bool fills_the_gpu =
      p.sequences == 1 && p.deal.rounds == 1 && 8 * p.deal.turns >= 7 * p.cta_groups.value;
  p.weighs_units = !is_short && !(fits_a_lap && fills_the_gpu);
}

// Divides the sequences between the kernels, and chooses how each finds its work.
UnitRows choose_kernels(Params& p, Longest longest, const Device& device) {
  const int group = p.group.value, ctas = device.multiprocessors, most = prefill_rows(p.head_size);
  const bool prefills = longest.tokens > max_decode_tokens(group) && device.warpgroup_mma &&
                        p.page_size.value % kPageMultiple == 0;
  p.unit_rows = most, p.max_decode_tokens = prefills ? max_decode_tokens(group) : kUnbounded;
  if (prefills && p.split_keys) {
    const Batch batch{p.sequences, longest.tokens, longest.keys,
                      int64_t{p.sequences} * longest.tokens == p.tokens};
    if (const int rows = wide_step_rows(batch, p.head_size, group, p.kv_heads, ctas)) {
      const int hands_per_head = ceil_div(longest.tokens * group, rows);
      if (is_wide_step_queued(rows, p.head_size, p.sequences * p.kv_heads, ctas)) {
        p.unit_rows = rows, p.max_decode_tokens = 0;
      } else {
        p.planning = Planning::kAsDecode, p.max_decode_tokens = kUnbounded;
        schedule_steps(p, longest, rows, hands_per_head, kPrefillKeys, kWideStepSplitCost, ctas);
      }
      return {0, rows};
    }
    p.max_decode_tokens = batch.is_uniform ? 0 : max_decode_tokens(group, kMixedDecodeRows);
    const int fewest =
        unplanned_rows(p.head_size, p.tokens * group, p.sequences, p.kv_heads, longest.keys, ctas);
    if (fewest) p.planning = Planning::kOneUnit, p.unit_rows = fewest;
  }
  if (p.max_decode_tokens == 0) return {0, most};
  const int rows = lesser(longest.tokens, p.max_decode_tokens) * group;
  const int capacity = decode_capacity(rows, device.warpgroup_mma);
  schedule_steps(p, longest, capacity, 1, decode_keys(p.head_size),
                 decode_split_cost(lesser(rows, capacity), p.head_size), ctas);
  return {capacity, prefills ? most : 0};
}

SplitResults split_results(const Params& p, UnitRows rows, const Workspace& scratch) {
  SplitResults results{};
  const auto add_if = [&](bool may_split, const Partials& partials) {
    if (p.split_keys && may_split) results.of_kernel[results.kernels++] = partials;
  };
  add_if(rows.decode && p.may_be_long(), scratch.decode);
  add_if(p.planning == Planning::kAsDecode ? p.may_be_long() : rows.has_queue(p), scratch.prefill);
  return results;
}

// The id of the graph capture that the stream is in, or 0.
int64_t capture_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  require_success(cudaStreamGetCaptureInfo(stream, &status, &id));
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

cudaError_t run(Params p, Longest longest, const SharedPlan& plan, const Tensor& q,
                const Device& device, cudaStream_t stream) {
  require(arch_for(device.compute).float8,
          "paged_attention needs a GPU, and a build, of compute capability 8.9 or newer");
  // A graph is replayed for other lengths than those that it is captured with.
  const int64_t capture = capture_of(stream);
  if (capture) longest.keys = p.max_keys;
  const UnitRows rows = choose_kernels(p, longest, device);
  const bool queues = rows.has_queue(p);
  const auto signature = SharedPlan::signature_of(p, stream, capture);
  char* const shared = queues ? plan.room_for(signature, QueueLayout(p, device).bytes()) : nullptr;
  const Workspace scratch(p, device, rows.decode, rows.prefill, shared, q);
  cudaError_t status = cudaSuccess;
  const auto run_if = [&](bool wanted, auto kernel, const auto&... buffers) {
    if (wanted && !status) status = kernel(p, buffers..., device, stream);
  };
  run_if(queues && !(shared && plan.holds(signature)), run_prefill_plan, scratch.prefill,
         scratch.queue);
  run_if(rows.decode, run_decode, scratch.decode);
  run_if(rows.prefill, run_prefill, scratch.prefill, scratch.queue);
  const SplitResults results = split_results(p, rows, scratch);
  run_if(results.kernels, run_combine, results);
  if (!status) plan.record_if_first(signature);
  return status;
}

bool is_16_bit(const Tensor& tensor) {
  return tensor.scalar_type() == ScalarType::BFloat16 || tensor.scalar_type() == ScalarType::Half;
}

template <bool Launch>
void paged_attention(Tensor out, OptionalTensor lse, Tensor q, Tensor k_cache, Tensor v_cache,
                     Tensor block_table, Tensor seq_lens, OptionalTensor cu_seqlens,
                     int64_t max_query_len, double scale, OptionalTensor q_scale,
                     OptionalTensor k_scale, OptionalTensor v_scale, bool causal,
                     std::optional<int64_t> window, std::optional<double> softcap,
                     OptionalTensor sinks, bool split_keys, std::optional<int64_t> max_seq_len,
                     OptionalTensor plan_buffer, OptionalTensor plan_signature) {
  const Inputs in{q};
  Params p{};
  in("q", q).shaped({kAny, kAny, kAny});
  const int64_t tokens = q.size(0), heads = q.size(1), head_size = q.size(2);
  require(is_16_bit(q) || q.scalar_type() == ScalarType::Float8_e4m3fn,
          "q must be bfloat16, float16 or float8_e4m3fn, got ", q.scalar_type());
  require(head_size == 64 || head_size == 128 || head_size == 256,
          "q's head size must be 64, 128 or 256, got ", head_size);
  require(std::max<int64_t>(tokens, 1) * heads <= kUnbounded, "q can have at most ", kUnbounded,
          " tokens times heads");
  p.q = in("q", q).aligned_rows().view<2>();
  require(is_16_bit(out), "out must be bfloat16 or float16, got ", out.scalar_type());
  p.out = in("out", out).shaped({tokens, heads, head_size}).writable().aligned_rows().view<2>();
  require(tokens == 0 || p.out.data != p.q.data, "out can't be q");
  if (lse) {
    p.lse = in("lse", *lse)
                .typed(ScalarType::Float, "float32")
                .shaped({tokens, heads})
                .writable()
                .view<2>();
  }

  p.k = in.cache("k_cache", k_cache, {kAny, kAny, kAny, head_size});
  const int64_t pages = k_cache.size(0), page_size = k_cache.size(1), kv_heads = k_cache.size(2);
  require(k_cache.numel() > 0, "k_cache can't be empty");
  require(std::max(pages, page_size) <= kUnbounded, "k_cache can have at most ", kUnbounded,
          " pages, and slots in each");
  require(heads > 0 && heads % kv_heads == 0, "q's ", heads,
          " heads must be a multiple of k_cache's ", kv_heads);
  p.v = in.cache("v_cache", v_cache, {pages, page_size, kv_heads, head_size});
  p.tokens = tokens, p.kv_heads = kv_heads, p.group = FastDivmod::of(heads / kv_heads),
  p.head_size = head_size;
  p.pages = pages, p.page_size = FastDivmod::of(page_size);

  p.seq_lens = in("seq_lens", seq_lens).int32().shaped({cu_seqlens ? kAny : tokens}).view<1>();
  const int64_t sequences = seq_lens.size(0);
  require(sequences * kv_heads <= kUnbounded, "seq_lens has too many sequences: ", sequences);
  p.block_table = in("block_table", block_table).int32().shaped({sequences, kAny}).view<2>();
  if (cu_seqlens)
    p.cu_seqlens = in("cu_seqlens", *cu_seqlens).int32().shaped({sequences + 1}).view<1>();
  p.sequences = sequences;
  p.max_keys = std::min<int64_t>(block_table.size(1) * page_size, kUnbounded);
  require(max_query_len >= 0, "max_query_len can't be negative, got ", max_query_len);
  require(max_seq_len.value_or(0) >= 0, "max_seq_len can't be negative, got ",
          max_seq_len.value_or(0));
  const Longest longest{
      static_cast<int>(std::min(max_query_len, cu_seqlens ? tokens : 1)),
      static_cast<int>(std::min<int64_t>(max_seq_len.value_or(p.max_keys), p.max_keys))};

  require(std::isfinite(scale), "scale must be finite, got ", scale);
  p.scale = scale;
  p.q_scale = in.scales("q_scale", q_scale, kv_heads);
  p.k_scale = in.scales("k_scale", k_scale, kv_heads);
  p.v_scale = in.scales("v_scale", v_scale, kv_heads);
  if (window) require(*window > 0, "window must be positive, got ", *window);
  const int radius = std::min<int64_t>(window ? *window - 1 : kUnbounded, kUnbounded);
  p.window = {radius, causal ? 0 : radius};
  if (softcap) {
    require(*softcap > 0 && std::isfinite(*softcap), "softcap must be positive and finite, got ",
            *softcap);
    p.softcap = *softcap;
  }
  if (sinks) p.sinks = in("sinks", *sinks).floating().shaped({heads}).view<1>();
  p.split_keys = split_keys;
  require(!plan_buffer == !plan_signature, "a plan needs both its buffer and its signature");
  const SharedPlan plan = plan_buffer ? SharedPlan(*plan_buffer, *plan_signature, q) : SharedPlan();

  if (!Launch || sequences == 0 || tokens == 0) return;
  run_on_device_of(q, [&](const Device& device, cudaStream_t stream) {
    return run(p, longest, plan, q, device, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ebbtide, m) {
  define_with_check(
      m,
      "paged_attention(Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor k_cache, Tensor v_cache, "
      "Tensor block_table, Tensor seq_lens, Tensor? cu_seqlens, int max_query_len, float scale, "
      "Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, bool causal, int? window, "
      "float? softcap, Tensor? sinks, bool split_keys, int? max_seq_len=None, "
      "Tensor(c!)? plan_buffer=None, Tensor(d!)? plan_signature=None)");
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CUDA, m) {
  m.impl("paged_attention", TORCH_BOX(&paged_attention<true>));
}

STABLE_TORCH_LIBRARY_IMPL(ebbtide, CPU, m) {
  m.impl("_check_paged_attention", TORCH_BOX(&paged_attention<false>));
}

}  // namespace ebbtide::attention
