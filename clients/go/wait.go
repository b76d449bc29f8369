package ratelimit

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "ratelimit-grpc/clients/go/ratelimit/v1"
)

// A waiter that sleeps for longer loses its place in the server's line.
const longestSleep = 900 * time.Millisecond

// Wait takes the charge as soon as it fits. Waiters of every process and
// language go by [Priority], and then by arrival.
//
// Once it is sure that there is no room before the context's deadline, it
// returns [ErrWaitTimeout] and charges nothing. A policy that fails closed, the
// client's or the server's, ends it with an [ErrStore]. If the deadline cuts a
// take short, that take may have been charged, and the error is a plain
// [context.DeadlineExceeded].
func (c *Client) Wait(ctx context.Context, charge Charge, options ...Option) (Result, error) {
	return only(c.wait(ctx, []Charge{charge}, termsOf(options),
		func(terms terms) (MultiResult, error) { return c.take(ctx, charge, terms) }))
}

// WaitAll is [Client.Wait] for a group, which is taken whole.
func (c *Client) WaitAll(ctx context.Context, charges []Charge, options ...Option) (MultiResult, error) {
	return c.wait(ctx, charges, termsOf(options),
		func(terms terms) (MultiResult, error) { return c.takeAll(ctx, charges, terms) })
}

func (c *Client) wait(
	ctx context.Context, charges []Charge, terms terms, ask func(terms) (MultiResult, error),
) (MultiResult, error) {
	for _, charge := range charges {
		if charge.n <= 0 {
			return MultiResult{}, errorf(ErrInvalidN, "n must be positive, not %d", charge.n)
		}
	}
	terms.ticket = &pb.Ticket{Id: rand.Text(), Priority: terms.priority}
	began, inLine := time.Now(), false
	defer func() {
		if inLine {
			go c.leaveLine(charges, terms)
		}
	}()
	for {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			return MultiResult{}, ErrWaitTimeout
		}
		group, err := ask(terms)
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
