package ratelimit

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// Further calls wait their turn, since a burst would otherwise spend its deadlines in queues.
const maxInFlight = 128

type rpc[Reply any] func(ctx context.Context, trailer grpc.CallOption) (Reply, error)

// traffic is what a client's calls know of each other.
type traffic struct {
	inFlight chan struct{}

	sync.Mutex
	answeredAt, outageAt time.Time
	outage               error
}

// call makes one RPC. Its error is an ErrStore for an outage or overload, and for nothing else.
// A call that finishes is not cut short by ctx once it has been sent.
func call[Reply any](ctx context.Context, c *Client, ask rpc[Reply], finishes bool) (reply Reply, err error) {
	queuedAt := time.Now()
	select {
	case c.traffic.inFlight <- struct{}{}:
		defer func() { <-c.traffic.inFlight }()
	case <-ctx.Done():
	}
	if err := cmp.Or(ctx.Err(), c.traffic.outageSince(queuedAt)); err != nil {
		return reply, err
	}
	// The caller's metadata is meant for other servers, and may hold their tokens.
	sending, deadline := metadata.NewOutgoingContext(ctx, nil), time.Now().Add(c.timeout)
	if finishes {
		sending = context.WithoutCancel(sending)
	}
	sending, cancel := context.WithDeadline(sending, deadline)
	defer cancel()
	var trailer metadata.MD
	reply, err = ask(sending, grpc.Trailer(&trailer))
	callersDeadline, hasDeadline := ctx.Deadline()
	c.traffic.Lock()
	defer c.traffic.Unlock()
	switch {
	case err == nil:
		c.traffic.answeredAt = time.Now()
		return reply, nil
	case ctx.Err() != nil:
		return reply, ctx.Err()
	case status.Code(err) == codes.DeadlineExceeded && hasDeadline && callersDeadline.Before(deadline):
		// gRPC can notice the caller's deadline just before the context does.
		return reply, context.DeadlineExceeded
	case c.conn.GetState() == connectivity.Shutdown:
		return reply, errors.New("ratelimit: the client is closed")
	}
	err = errorFor(c.address, err, trailer, c.traffic.answeredAt.After(deadline.Add(-c.timeout/2)))
	if errors.Is(err, ErrUnreachable) && time.Since(c.traffic.answeredAt) > c.timeout/2 {
		c.traffic.outage, c.traffic.outageAt = err, time.Now()
	}
	return reply, err
}

// outageSince spares each queued call a timeout of its own to learn of the same outage.
func (t *traffic) outageSince(queuedAt time.Time) error {
	t.Lock()
	defer t.Unlock()
	if t.outageAt.After(queuedAt) {
		return t.outage
	}
	return nil
}
