# Each row's loss and its derivatives. NumPy's exp does not promise a row the same bits wherever it
# stands in an array; a call of the C library's for each row does.

cdef enum Loss:
    BINOMIAL, MULTINOMIAL, SQUARED, ABSOLUTE, QUANTILE, POISSON, GAMMA

LOSSES = {
    "binomial": BINOMIAL,
    "multinomial": MULTINOMIAL,
    "squared_error": SQUARED,
    "absolute_error": ABSOLUTE,
    "quantile": QUANTILE,
    "poisson": POISSON,
    "gamma": GAMMA,
}


cdef struct Curve:
    double value
    double gradient
    double hessian


cdef inline Curve curve_at(Loss loss, double score, double y, double level) noexcept nogil:
    cdef double e, sign, share
    if loss == BINOMIAL:
        sign = 1 - 2 * y
        e = exp(-fabs(score))
        share = 1 / (1 + e)
        score *= sign
        return Curve(
            log(1 + e) + (score + fabs(score)) / 2,
            sign * share * max(e, <double>(score > 0)),
            e * share * share,
        )
    if loss == SQUARED:
        return Curve((score - y) * (score - y) / 2, score - y, 1)
    if loss == ABSOLUTE:
        return Curve(fabs(score - y), 2.0 * (y < score) - 1, 1)
    if loss == QUANTILE:
        sign = (y < score) - level
        return Curve(sign * (score - y), sign, 1)
    if loss == POISSON:
        e = exp(score)
        return Curve(e - y * score, e - y, e)
    e = y * exp(-score)
    return Curve(score + e, 1 - e, e)


def differentiate(
    str name,
    double level,
    const double[:, ::1] scores,
    const double[::1] y,
    const double[::1] weights,
    double[::1] losses,
    double[:, ::1] gradients,
    double[:, ::1] hessians,
):
    """Writes weighted losses, gradients and hessians. Returns each one's largest size, or NaN."""
    cdef Loss loss = LOSSES[name]
    cdef Py_ssize_t i, k, outputs = scores.shape[0]
    cdef Curve row, most = Curve(0, 0, 0)
    cdef double top, total, p, poison = 0
    with nogil:
        for i in range(y.shape[0]):
            if loss == MULTINOMIAL:
                top, total = scores[0, i], 0
                for k in range(outputs):
                    top = max(top, scores[k, i])
                for k in range(outputs):
                    gradients[k, i] = exp(scores[k, i] - top)
                    total += gradients[k, i]
                row.value = log(total) + (top - scores[<Py_ssize_t>y[i], i])
            else:
                row = curve_at(loss, scores[0, i], y[i], level)
            for k in range(outputs):
                if loss == MULTINOMIAL:
                    p = gradients[k, i] / total
                    row.gradient, row.hessian = p - (k == y[i]), p * (1 - p)
                gradients[k, i] = row.gradient * weights[i]
                hessians[k, i] = row.hessian * weights[i]
                most.gradient = max(most.gradient, fabs(gradients[k, i]))
                most.hessian = max(most.hessian, hessians[k, i])
            losses[i] = row.value * weights[i]
            most.value = max(most.value, fabs(losses[i]))
            poison += 0 * losses[i]  # max() would drop a NaN
    return most.value + poison, most.gradient, most.hessian


cdef inline int64_t nearest_integer(double x) noexcept nogil:
    return <int64_t>(x + copysign(0.5, x))


def rounded_sum(const double[::1] values, double scale):
    """Returns the sum of the nearest integers to values × scale."""
    cdef int64_t total = 0
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            total += nearest_integer(values[i] * scale)
    return total
