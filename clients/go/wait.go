package ratelimit

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "ratelimit-grpc/clients/go/ratelimit/v1"
)

// A waiter that sleeps for longer loses its place in the server's line.
const longestSleep = 900 * time.Millisecond

// A waiter in line asks until its deadline, so its last call may be in flight then. Cutting that
// short would leave it unknown whether it was charged, so it gets this much longer.
const lastCallGrace = 250 * time.Millisecond

// Wait takes the charge as soon as it fits. Waiters of every process and
// language go by [Priority], and then by arrival.
//
// Once it is sure that there is no room before the context's deadline, it
// returns [ErrWaitTimeout] and charges nothing. A policy that fails closed, the
// client's or the server's, ends it with an [ErrStore]. A repeated take that is
// in flight at the deadline gets 250 ms more. If a take is cut short, it may have
// been charged, and the error is a plain [context.DeadlineExceeded].
func (c *Client) Wait(ctx context.Context, charge Charge, options ...Option) (Result, error) {
	return only(c.wait(ctx, []Charge{charge}, termsOf(options),
		func(ctx context.Context, terms terms) (MultiResult, error) { return c.take(ctx, charge, terms) }))
}

// WaitAll is [Client.Wait] for a group, which is taken whole.
func (c *Client) WaitAll(ctx context.Context, charges []Charge, options ...Option) (MultiResult, error) {
	return c.wait(ctx, charges, termsOf(options),
		func(ctx context.Context, terms terms) (MultiResult, error) { return c.takeAll(ctx, charges, terms) })
}

func (c *Client) wait(
	ctx context.Context, charges []Charge, terms terms, ask func(context.Context, terms) (MultiResult, error),
) (MultiResult, error) {
	for _, charge := range charges {
		if charge.n <= 0 {
			return MultiResult{}, errorf(ErrInvalidN, "n must be positive, not %d", charge.n)
		}
	}
	terms.ticket = &pb.Ticket{Id: rand.Text(), Priority: terms.priority}
	graced, stop := withGrace(ctx)
	defer stop()
	began, inLine := time.Now(), false
	defer func() {
		if inLine {
			go c.leaveLine(slices.Clone(charges), terms) // The caller may reuse its slice.
		}
	}()
	for {
		if err := ctx.Err(); errors.Is(err, context.DeadlineExceeded) {
			return MultiResult{}, ErrWaitTimeout
		} else if err != nil {
			return MultiResult{}, err
		}
		asking := ctx
		if inLine {
			asking = graced
		}
		group, err := ask(asking, terms)
		if err != nil {
			return group, err
		}
		inLine = group.RetryAfter > 0 && !group.Degraded
		if err := whyGiveUp(ctx, group); err != nil || group.Allowed {
			return group, err
		}
		select {
		case <-time.After(min(group.RetryAfter, longestSleep)):
		case <-ctx.Done(): // The next round sends nothing, and ends the wait.
		}
		terms.ticket.Waited = durationpb.New(time.Since(began))
	}
}

// withGrace ends when ctx is cancelled, or lastCallGrace after its deadline.
func withGrace(ctx context.Context) (context.Context, func()) {
	deadline, ok := ctx.Deadline()
	if !ok {
		return ctx, func() {}
	}
	graced, cancel := context.WithDeadline(context.WithoutCancel(ctx), deadline.Add(lastCallGrace))
	stop := context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.Canceled) {
			cancel()
		}
	})
	return graced, func() { stop(); cancel() }
}

func whyGiveUp(ctx context.Context, group MultiResult) error {
	deadline, hasDeadline := ctx.Deadline()
	var late error
	for _, result := range group.Results {
		isHint := result.Reason == ReasonQueue || result.Reason == ReasonConcurrency
		switch {
		case result.Allowed:
		case result.refusal != nil:
			return result.refusal
		case result.RetryAfter <= 0:
			return errorf(ErrExceedsLimit, "the cost is above the limit of %d, so it can never fit", result.Limit)
		case hasDeadline && !isHint && time.Until(deadline) <= result.RetryAfter:
			late = errorf(ErrWaitTimeout, "the limit has no room before the deadline (none for %v)", result.RetryAfter)
		}
	}
	return late
}

// leaveLine lets those behind go on at once. If it fails, the server soon drops the ticket anyway.
func (c *Client) leaveLine(charges []Charge, terms terms) {
	pb.NewMultiServiceClient(c.conn).Check(context.Background(),
		&pb.MultiServiceCheckRequest{Charges: messagesOf(charges), Tier: orEmpty(terms.tier), Ticket: terms.ticket})
}
