// The stand-in's built-in operators: plain loops in double precision, which share nothing with the references.
#include <cmath>
#include <cstring>

#include "aclnnop/aclnn_elementwise.h"
#include "aclnnop/aclnn_others.h"

namespace {

using In = const aclTensor*;
using Out = aclTensor*;
using Scalar = const aclScalar*;
using Ints = const aclIntArray*;
using Index = const Sizes&;

void Fill(In out, const std::function<double(Index)>& value) {
  ForEach(out->shape, [&](Index i) { out->Set(i, value(i)); });
}

void AddTo(In out, Index i, double value) { out->Set(i, out->Get(i) + value); }

size_t Axis(In x, int64_t dim) { return dim < 0 ? dim + x->shape.size() : dim; }

Sizes With(Sizes index, size_t axis, int64_t at) { return index[axis] = at, index; }

// The sum of a function over some axes of `x`, at an index that has all of its axes.
double Sum(In x, const Sizes& dims, Sizes at, const std::function<double(double)>& function) {
  Sizes extents;
  for (int64_t dim : dims) extents.push_back(x->shape[Axis(x, dim)]);
  double sum = 0;
  ForEach(extents, [&](Index j) {
    for (size_t n = 0; n < dims.size(); ++n) at[Axis(x, dims[n])] = j[n];
    sum += function(x->Get(at));
  });
  return sum;
}

// Puts back the axes that a reduction has dropped.
Sizes Kept(In x, const Sizes& dims, bool are_kept, Sizes index) {
  for (size_t axis = 0; axis < x->shape.size() && !are_kept; ++axis) {
    for (int64_t dim : dims) index.insert(index.begin() + std::min(axis, index.size()), Axis(x, dim) == axis, 0);
  }
  return index;
}

double Dot(In x, In y, Index i) {
  const size_t last = i.size() - 1;
  double sum = 0;
  for (int64_t k = 0; k < x->shape.back(); ++k) sum += x->Get(With(i, last, k)) * y->Get(With(i, last - 1, k));
  return sum;
}

// Visits the index of each input value and weight that make one output of a two-dimensional convolution.
void Taps(In x, In w, Index y, Ints stride, Ints padding, Ints dilation, int64_t groups,
          const std::function<void(Index, Index)>& visit) {
  ForEach({w->shape[1], w->shape[2], w->shape[3]}, [&](Index k) {
    Sizes at{y[0], y[1] / (w->shape[0] / groups) * w->shape[1] + k[0]};
    for (int axis : {0, 1}) {
      at.push_back(y[2 + axis] * stride->items[axis] + k[1 + axis] * dilation->items[axis] - padding->items[axis]);
      if (at.back() < 0 || at.back() >= x->shape[2 + axis]) return;
    }
    visit(at, {y[1], k[0], k[1], k[2]});
  });
}

// Writes values one after another, and gives the output its shape.
void Shrink(Out out, const Sizes& shape, const std::vector<double>& values) {
  out->shape = shape;
  out->strides = shape.size() == 1 ? Sizes{1} : Sizes{shape[1], 1};
  size_t n = 0;
  Fill(out, [&](Index) { return values[n++]; });
}

}  // namespace

#define UNPACK(...) __VA_ARGS__
// Defines both phases. The first checks `condition`, and asks for a workspace whose size varies, and may be zero.
#define CALL(name, parameters, needed, condition, ...)                                                     \
  aclnnStatus aclnn##name##GetWorkspaceSize(UNPACK parameters, uint64_t* size, aclOpExecutor** executor) { \
    if (!(condition)) return Fail(kInvalidArgument, "EZ1001: it does not hold that " #condition);          \
    const auto kernel = [=](char*) { return [=] { __VA_ARGS__; }(), 0; };                                  \
    return Plan("aclnn" #name, {UNPACK needed}, sizeof(#name) % 3 * 1001, kernel, size, executor);         \
  }                                                                                                        \
  SECOND_PHASE(aclnn##name)
#define MAP(name, parameters, needed, ...) \
  CALL(name, parameters, needed, true, Fill(out, [&](Index i) -> double { return __VA_ARGS__; }))
#define UNARY(name, ...) MAP(name, (In self, Out out), (self, out), [](double x) { return __VA_ARGS__; }(self->Get(i)))

UNARY(Abs, std::abs(x))
UNARY(Neg, -x)
UNARY(Exp, std::exp(x))
UNARY(Sqrt, std::sqrt(x))
UNARY(Tanh, std::tanh(x))
UNARY(Sigmoid, 1 / (1 + std::exp(-x)))
UNARY(Relu, std::max(x, 0.0))
UNARY(Gelu, x / (1 + std::exp(-std::sqrt(8 / M_PI) * (x + 0.044715 * std::pow(x, 3)))))
MAP(InplaceRelu, (Out out), (out), std::max(out->Get(i), 0.0))
MAP(Add, (In x, In y, Scalar alpha, Out out), (x, y, alpha, out), x->Get(i) + alpha->value * y->Get(i))
MAP(Sub, (In x, In y, Scalar alpha, Out out), (x, y, alpha, out), x->Get(i) - alpha->value * y->Get(i))
MAP(Adds, (In x, Scalar y, Scalar alpha, Out out), (x, y, alpha, out), x->Get(i) + alpha->value * y->value)
MAP(InplaceAdd, (In out, In y, Scalar alpha), (out, y, alpha), out->Get(i) + alpha->value * y->Get(i))
MAP(InplaceMuls, (Out out, Scalar y), (out, y), out->Get(i) * y->value)
MAP(Mul, (In x, In y, Out out), (x, y, out), x->Get(i) * y->Get(i))
MAP(Div, (In x, In y, Out out), (x, y, out), x->Get(i) / y->Get(i))
MAP(GtTensor, (In x, In y, Out out), (x, y, out), x->Get(i) > y->Get(i))
MAP(SWhere, (In mask, In x, In y, Out out), (mask, x, y, out), (mask->Get(i) ? x : y)->Get(i))
MAP(Clamp, (In x, Scalar low, Scalar high, Out out), (x, out),
    std::fmin(std::fmax(x->Get(i), low ? low->value : NAN), high ? high->value : NAN))
MAP(LeakyRelu, (In x, Scalar slope, Out out), (x, slope, out), x->Get(i) * (x->Get(i) < 0 ? slope->value : 1))
MAP(Softmax, (In x, int64_t dim, Out out), (x, out), std::exp(x->Get(i)) / Sum(x, {dim}, i, exp))
MAP(IndexSelect, (In x, int64_t dim, In index, Out out), (x, index, out),
    x->Get(With(i, Axis(x, dim), index->Get({i[Axis(x, dim)]}))))

CALL(Cast, (In x, aclDataType type, Out out), (x, out), type == out->type,
     { Fill(out, [&](Index i) { return x->Get(i); }); })

CALL(ForeachAddScalarList, (const aclTensorList* x, const aclScalarList* y, const aclTensorList* out), (x, y, out),
     x->items.size() == y->items.size(), {
       for (size_t n = 0; n < x->items.size(); ++n) {
         Fill(out->items[n], [&](Index i) { return x->items[n]->Get(i) + y->items[n]->value; });
       }
     })

CALL(ReduceSum, (In x, Ints dims, bool keep, aclDataType type, Out out), (x, dims, out), type == out->type, {
  Fill(out, [&](Index i) { return Sum(x, dims->items, Kept(x, dims->items, keep, i), [](double y) { return y; }); });
})

CALL(MaxDim, (In x, int64_t dim, bool keep, Out out, Out indices), (x, out, indices), true, {
  const size_t axis = Axis(x, dim);
  ForEach(out->shape, [&](Index i) {
    Sizes best = Kept(x, {dim}, keep, i);
    for (int64_t k = 0; k < x->shape[axis]; ++k) {
      if (x->Get(With(best, axis, k)) > x->Get(best)) best[axis] = k;
    }
    out->Set(i, x->Get(best));
    indices->Set(i, best[axis]);
  });
})

CALL(LayerNorm, (In x, Ints shape, In weight, In bias, double eps, Out out, Out mean, Out rstd), (x, shape, out), true,
     {
       Sizes dims;
       for (size_t n = 1; n <= shape->items.size(); ++n) dims.push_back(x->shape.size() - n);
       Fill(out, [&](Index i) {
         const double count = Sum(x, dims, i, [](double) { return 1; });
         const double centre = Sum(x, dims, i, [&](double y) { return y / count; });
         const double scale =
             std::pow(Sum(x, dims, i, [&](double y) { return std::pow(y - centre, 2) / count; }) + eps, -0.5);
         if (mean) mean->Set(i, centre);
         if (rstd) rstd->Set(i, scale);
         return (x->Get(i) - centre) * scale * (weight ? weight->Get(i) : 1) + (bias ? bias->Get(i) : 0);
       });
     })

CALL(Cat, (const aclTensorList* parts, int64_t dim, Out out), (parts, out), true, {
  const size_t axis = Axis(out, dim);
  int64_t start = 0;
  for (In x : parts->items) {
    ForEach(x->shape, [&](Index i) { out->Set(With(i, axis, start + i[axis]), x->Get(i)); });
    start += x->shape[axis];
  }
})

CALL(SplitTensor, (In x, uint64_t length, int64_t dim, aclTensorList* parts), (x, parts), true, {
  const size_t axis = Axis(x, dim);
  for (size_t n = 0; n < parts->items.size(); ++n) {
    Fill(parts->items[n], [&](Index i) { return x->Get(With(i, axis, n * length + i[axis])); });
  }
})

CALL(Permute, (In x, Ints dims, Out out), (x, dims, out), true, {
  Fill(out, [&](Index i) {
    Sizes at(i.size());
    for (size_t axis = 0; axis < i.size(); ++axis) at[Axis(x, dims->items[axis])] = i[axis];
    return x->Get(at);
  });
})

CALL(MaskedSelect, (In x, In mask, Out out), (x, mask, out), out->Size() == x->Size(), {
  std::vector<double> values;
  ForEach(x->shape, [&](Index i) { values.insert(values.end(), size_t(mask->Get(i)), x->Get(i)); });
  Shrink(out, {int64_t(values.size())}, values);
})

CALL(Nonzero, (In x, Out out), (x, out), out->type == ACL_INT64, {
  const int64_t rank = x->shape.size();
  std::vector<double> values;
  ForEach(x->shape, [&](Index i) { values.insert(values.end(), i.begin(), x->Get(i) ? i.end() : i.begin()); });
  Shrink(out, {int64_t(values.size()) / rank, rank}, values);
})

CALL(Matmul, (In x, In y, Out out, int8_t cube), (x, y, out), cube >= 0 && cube <= 3,
     { Fill(out, [&](Index i) { return Dot(x, y, i); }); })

CALL(Addmm, (In z, In x, In y, Scalar beta, Scalar alpha, Out out, int8_t cube), (z, x, y, beta, alpha, out),
     cube >= 0 && cube <= 3,
     { Fill(out, [&](Index i) { return beta->value * z->Get(i) + alpha->value * Dot(x, y, i); }); })

CALL(Einsum, (const aclTensorList* x, const char* equation, Out out), (x, out), !strcmp(equation, "a,b->ab"),
     { Fill(out, [&](Index i) { return x->items[0]->Get({i[0]}) * x->items[1]->Get({i[1]}); }); })

CALL(Convolution,
     (In x, In w, In bias, Ints stride, Ints padding, Ints dilation, bool transposed, Ints extra, int64_t groups,
      Out out, int8_t cube),
     (x, w, stride, padding, dilation, extra, out), x->format == ACL_FORMAT_NCHW && !transposed && cube <= 3, {
       Fill(out, [&](Index y) {
         double sum = bias ? bias->Get({y[1]}) : 0;
         Taps(x, w, y, stride, padding, dilation, groups, [&](Index i, Index k) { sum += x->Get(i) * w->Get(k); });
         return sum;
       });
     })

CALL(ConvolutionBackward,
     (In dy, In x, In w, Ints, Ints stride, Ints padding, Ints dilation, bool transposed, Ints extra, int groups,
      const aclBoolArray* mask, int8_t cube, Out dx, Out dw, Out db),
     (dy, x, w, stride, padding, dilation, extra, mask), x->format == ACL_FORMAT_NCHW && !transposed && cube <= 3, {
       const In gradients[] = {dx, dw, db};
       for (int n : {0, 1, 2}) {
         if (mask->items[n]) Fill(gradients[n], [](Index) { return 0; });
       }
       ForEach(dy->shape, [&](Index y) {
         Taps(x, w, y, stride, padding, dilation, groups, [&](Index i, Index k) {
           if (mask->items[0]) AddTo(dx, i, dy->Get(y) * w->Get(k));
           if (mask->items[1]) AddTo(dw, k, dy->Get(y) * x->Get(i));
         });
         if (mask->items[2]) AddTo(db, {y[1]}, dy->Get(y));
       });
     })
