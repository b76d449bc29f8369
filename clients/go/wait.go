package ratelimit

import (
	"context"
	"errors"
	"time"
)

// Wait takes the charge as soon as it fits: it sleeps for each denial's
// RetryAfter, and asks again. Waiters do not queue.
//
// If there is no room before the context's deadline, it returns
// [ErrWaitTimeout] at once and charges nothing. A policy that fails closed, the
// client's or the server's, ends it with an [ErrStore]. If the deadline cuts a
// take short, that take may have been charged, and the error is a plain
// [context.DeadlineExceeded].
func (c *Client) Wait(ctx context.Context, charge Charge, options ...Option) (Result, error) {
	if charge.n <= 0 {
		return Result{}, errorf(ErrInvalidN, "n must be positive, not %d", charge.n)
	}
	deadline, hasDeadline := ctx.Deadline()
	for {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			return Result{}, ErrWaitTimeout
		}
		result, err := c.Take(ctx, charge, options...)
		switch {
		case err != nil || result.Allowed:
			return result, err
		case result.refusal != nil:
			return result, result.refusal
		case result.RetryAfter <= 0:
			return result, errorf(ErrExceedsLimit, "the cost is above the limit of %d, so it can never fit", result.Limit)
		case hasDeadline && time.Until(deadline) <= result.RetryAfter:
			return result, errorf(ErrWaitTimeout, "the limit has no room before the deadline (none for %v)", result.RetryAfter)
		}
		select {
		case <-time.After(result.RetryAfter):
		case <-ctx.Done(): // The next round sends nothing, and ends the wait.
		}
	}
}
