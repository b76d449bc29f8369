package ratelimit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "ratelimit-grpc/clients/go/ratelimit/v1"
)

// Allow is [Client.Take] for a caller that needs only yes or no.
func (c *Client) Allow(ctx context.Context, charge Charge, options ...Option) (bool, error) {
	result, err := c.Take(ctx, charge, options...)
	return result.Allowed, err
}

// Check says whether [Client.Take] would be allowed now, and charges nothing.
func (c *Client) Check(ctx context.Context, charge Charge, options ...Option) (Result, error) {
	return only(c.decide(ctx, []Charge{charge}, options,
		func(ctx context.Context, tier, _ string, trailer grpc.CallOption) ([]*pb.Result, error) {
			if charge.key == nil {
				return resultIn(pb.NewResultLimiterServiceClient(c.conn).Check(ctx,
					&pb.ResultLimiterServiceCheckRequest{Limiter: charge.limiter, N: &charge.n, Tier: tier}, trailer))
			}
			return resultIn(pb.NewKeyedResultLimiterServiceClient(c.conn).Check(ctx,
				&pb.KeyedResultLimiterServiceCheckRequest{
					Limiter: charge.limiter, Key: *charge.key, N: &charge.n, Tier: tier,
				}, trailer))
		}))
}

// Take charges the units if they all fit, and nothing otherwise.
func (c *Client) Take(ctx context.Context, charge Charge, options ...Option) (Result, error) {
	return only(c.decide(ctx, []Charge{charge}, options,
		func(ctx context.Context, tier, id string, trailer grpc.CallOption) ([]*pb.Result, error) {
			if charge.key == nil {
				return resultIn(pb.NewResultLimiterServiceClient(c.conn).Take(ctx,
					&pb.ResultLimiterServiceTakeRequest{
						Limiter: charge.limiter, N: &charge.n, Tier: tier, RequestId: id,
					}, trailer))
			}
			return resultIn(pb.NewKeyedResultLimiterServiceClient(c.conn).Take(ctx,
				&pb.KeyedResultLimiterServiceTakeRequest{
					Limiter: charge.limiter, Key: *charge.key, N: &charge.n, Tier: tier, RequestId: id,
				}, trailer))
		}))
}

// TakeAll takes 1 to 128 charges if they all fit, and none otherwise.
func (c *Client) TakeAll(ctx context.Context, charges []Charge, options ...Option) (MultiResult, error) {
	results, err := c.decide(ctx, charges, options,
		func(ctx context.Context, tier, id string, trailer grpc.CallOption) ([]*pb.Result, error) {
			request := &pb.MultiServiceTakeRequest{Tier: tier, RequestId: id}
			for _, charge := range charges {
				request.Charges = append(request.Charges,
					&pb.Charge{Limiter: charge.limiter, Key: charge.key, N: &charge.n})
			}
			reply, err := pb.NewMultiServiceClient(c.conn).Take(ctx, request, trailer)
			return reply.GetResults(), err
		})
	if err != nil {
		return MultiResult{}, err
	}
	return multiResultOf(charges, results), nil
}

type rpc func(ctx context.Context, tier, requestID string, trailer grpc.CallOption) ([]*pb.Result, error)

// decide gives a result for each charge: the server's, or else the policy's.
func (c *Client) decide(ctx context.Context, charges []Charge, options []Option, ask rpc) ([]Result, error) {
	var terms terms
	for _, option := range options {
		option(&terms)
	}
	if err := checkRequest(charges, terms); err != nil {
		return nil, err
	}
	results := make([]Result, len(charges))
	messages, err := c.call(ctx, terms, ask)
	switch {
	case errors.Is(err, ErrStore):
		c.onError(err)
		for i, charge := range charges {
			results[i] = blindResult(charge, c.failClosed, err)
		}
	case err != nil:
		return nil, err
	case len(messages) != len(charges):
		return nil, fmt.Errorf("ratelimit: %s gave %d results for %d charges", c.address, len(messages), len(charges))
	default:
		for i, message := range messages {
			results[i] = resultOf(message)
		}
	}
	return results, nil
}

func (c *Client) call(ctx context.Context, terms terms, ask rpc) ([]*pb.Result, error) {
	deadline := time.Now().Add(c.timeout)
	// The caller's metadata is meant for other servers, and may hold their tokens.
	bounded, cancel := context.WithDeadline(metadata.NewOutgoingContext(ctx, nil), deadline)
	defer cancel()
	var trailer metadata.MD
	messages, err := ask(bounded, orEmpty(terms.tier), orEmpty(terms.requestID), grpc.Trailer(&trailer))
	callersDeadline, hasDeadline := ctx.Deadline()
	switch {
	case err == nil:
		return messages, nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case status.Code(err) == codes.DeadlineExceeded && hasDeadline && callersDeadline.Before(deadline):
		// gRPC can notice the caller's deadline just before the context does.
		return nil, context.DeadlineExceeded
	case c.conn.GetState() == connectivity.Shutdown:
		return nil, errors.New("ratelimit: the client is closed")
	}
	return nil, errorFor(c.address, err, trailer)
}

func resultIn(reply interface{ GetResult() *pb.Result }, err error) ([]*pb.Result, error) {
	if reply.GetResult() == nil {
		return nil, err
	}
	return []*pb.Result{reply.GetResult()}, err
}

func only(results []Result, err error) (Result, error) {
	if err != nil {
		return Result{}, err
	}
	return results[0], nil
}
