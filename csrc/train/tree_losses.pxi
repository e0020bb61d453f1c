# Each row's loss and its derivatives. NumPy's exp does not promise a row the same bits wherever it
# stands in an array; a call of the C library's for each row does, and so does plain arithmetic.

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
    cdef double e, sign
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


cdef inline double exp_of_negative(double x) noexcept nogil:
    """Returns exp(x) for x ≤ 0, as 2ᵏ times a Taylor series of the rest. It stops at exp(-700)."""
    cdef double shifted, k, r, r2, r4, low, middle, high, power
    cdef uint64_t bits
    x = max(x, -700.0)
    shifted = x * M_LOG2E + 6755399441055744.0  # 1.5 × 2⁵², which rounds k into the low bits
    k = shifted - 6755399441055744.0
    r = (x - k * 0.6931471803691238) - k * 1.9082149292705877e-10  # log 2, in two parts
    r2 = r * r
    r4 = r2 * r2
    low = (1 / 2.0 + r * (1 / 6.0)) + r2 * (1 / 24.0 + r * (1 / 120.0))
    middle = (1 / 720.0 + r * (1 / 5040.0)) + r2 * (1 / 40320.0 + r * (1 / 362880.0))
    high = 1 / 3628800.0 + r * (1 / 39916800.0) + r2 * (1 / 479001600.0 + r * (1 / 6227020800.0))
    memcpy(&bits, &shifted, 8)
    bits = (bits + 1023) << 52
    memcpy(&power, &bits, 8)
    return (1 + (r + r2 * (low + r4 * (middle + r4 * high)))) * power


cdef inline double log1p_of_fraction(double x) noexcept nogil:
    """Returns log(1 + x) for x from 0 to 1, by the series of 2 artanh(x / (2 + x))."""
    cdef double s = x / (2 + x), s2 = s * s, s4 = s2 * s2, even = 0, odd = 0
    cdef int k
    for k in range(7, -1, -1):
        even, odd = even * s4 + 2.0 / (4 * k + 1), odd * s4 + 2.0 / (4 * k + 3)
    return s * (even + s2 * odd)


cdef void logistic(
    Py_ssize_t count,
    const double* scores,
    const double* y,
    const double* weights,
    double* losses,
    double* gradients,
    double* hessians,
) noexcept nogil:
    """Does the loss of two classes in loops that the compiler vectorises. With the C library's
    functions, it took a quarter of a fit on a9a."""
    cdef Py_ssize_t i
    cdef double e, sign, share, wrong
    for i in range(count):
        hessians[i] = exp_of_negative(-fabs(scores[i]))
    for i in range(count):
        wrong = scores[i] * (1 - 2 * y[i])
        losses[i] = (log1p_of_fraction(hessians[i]) + (wrong + fabs(wrong)) / 2) * weights[i]
    for i in range(count):
        e, sign = hessians[i], 1 - 2 * y[i]
        share = 1 / (1 + e)
        gradients[i] = sign * share * (1.0 if scores[i] * sign > 0 else e) * weights[i]
        hessians[i] = e * share * share * weights[i]


cdef double largest(const double* values, Py_ssize_t count) noexcept nogil:
    """Returns the largest size, or NaN. Sizes are in the order of their bits, and NaN is above."""
    cdef uint64_t bits, most = 0
    cdef double size
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(&bits, values + i, 8)
        most = max(most, bits << 1)
    most >>= 1
    memcpy(&size, &most, 8)
    return size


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
    cdef Py_ssize_t i, k, outputs = scores.shape[0], count = y.shape[0]
    cdef Curve row, most
    cdef double top, total, p
    with nogil:
        if loss == BINOMIAL:
            for k in range((count + 255) // 256):  # blocks that stay in cache
                i = 256 * k
                logistic(
                    min(count - i, 256),
                    &scores[0, i], &y[i], &weights[i], &losses[i], &gradients[0, i], &hessians[0, i],
                )
        elif loss == MULTINOMIAL:
            for i in range(count):
                top, total = scores[0, i], 0
                for k in range(outputs):
                    top = max(top, scores[k, i])
                for k in range(outputs):
                    gradients[k, i] = exp(scores[k, i] - top)
                    total += gradients[k, i]
                losses[i] = (log(total) + (top - scores[<Py_ssize_t>y[i], i])) * weights[i]
                for k in range(outputs):
                    p = gradients[k, i] / total
                    gradients[k, i] = (p - (k == y[i])) * weights[i]
                    hessians[k, i] = p * (1 - p) * weights[i]
        else:
            for i in range(count):
                row = curve_at(loss, scores[0, i], y[i], level)
                losses[i] = row.value * weights[i]
                gradients[0, i], hessians[0, i] = row.gradient * weights[i], row.hessian * weights[i]
        most.value = largest(&losses[0], count)
        most.gradient = largest(&gradients[0, 0], outputs * count)
        most.hessian = largest(&hessians[0, 0], outputs * count)
    return most.value, most.gradient, most.hessian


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
