package ratelimit

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc"

	pb "ratelimit-grpc/clients/go/ratelimit/v1"
)

// Allow is [Client.Take] for a caller that needs only yes or no.
func (c *Client) Allow(ctx context.Context, charge Charge, options ...Option) (bool, error) {
	result, err := c.Take(ctx, charge, options...)
	return result.Allowed, err
}

// Check says whether [Client.Take] would be allowed now, and charges nothing.
func (c *Client) Check(ctx context.Context, charge Charge, options ...Option) (Result, error) {
	terms := termsOf(options)
	terms.checks = true
	tier := orEmpty(terms.tier)
	return only(c.decide(ctx, []Charge{charge}, terms,
		func(ctx context.Context, trailer grpc.CallOption) ([]*pb.Result, error) {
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
	return only(c.take(ctx, charge, termsOf(options)))
}

// TakeAll takes 1 to 128 charges if they all fit, and none otherwise.
func (c *Client) TakeAll(ctx context.Context, charges []Charge, options ...Option) (MultiResult, error) {
	return c.takeAll(ctx, charges, termsOf(options))
}

func (c *Client) take(ctx context.Context, charge Charge, terms terms) (MultiResult, error) {
	tier, id := orEmpty(terms.tier), orEmpty(terms.requestID)
	return c.decide(ctx, []Charge{charge}, terms,
		func(ctx context.Context, trailer grpc.CallOption) ([]*pb.Result, error) {
			if charge.key == nil {
				return resultIn(pb.NewResultLimiterServiceClient(c.conn).Take(ctx,
					&pb.ResultLimiterServiceTakeRequest{
						Limiter: charge.limiter, N: &charge.n, Tier: tier, RequestId: id, Ticket: terms.ticket,
					}, trailer))
			}
			return resultIn(pb.NewKeyedResultLimiterServiceClient(c.conn).Take(ctx,
				&pb.KeyedResultLimiterServiceTakeRequest{
					Limiter: charge.limiter, Key: *charge.key, N: &charge.n, Tier: tier, RequestId: id, Ticket: terms.ticket,
				}, trailer))
		})
}

func (c *Client) takeAll(ctx context.Context, charges []Charge, terms terms) (MultiResult, error) {
	return c.decide(ctx, charges, terms, func(ctx context.Context, trailer grpc.CallOption) ([]*pb.Result, error) {
		reply, err := pb.NewMultiServiceClient(c.conn).Take(ctx, &pb.MultiServiceTakeRequest{
			Charges: messagesOf(charges), Tier: orEmpty(terms.tier), RequestId: orEmpty(terms.requestID), Ticket: terms.ticket,
		}, trailer)
		return reply.GetResults(), err
	})
}

// checkAll takes the ticket, if there is one, out of line.
func (c *Client) checkAll(charges []Charge, terms terms) rpc[[]*pb.Result] {
	request := &pb.MultiServiceCheckRequest{Charges: messagesOf(charges), Tier: orEmpty(terms.tier), Ticket: terms.ticket}
	return func(ctx context.Context, trailer grpc.CallOption) ([]*pb.Result, error) {
		reply, err := pb.NewMultiServiceClient(c.conn).Check(ctx, request, trailer)
		return reply.GetResults(), err
	}
}

// decide gives a result for each charge: the server's, or else the policy's.
func (c *Client) decide(ctx context.Context, charges []Charge, terms terms, ask rpc[[]*pb.Result]) (MultiResult, error) {
	if err := checkRequest(charges, terms); err != nil {
		return MultiResult{}, err
	}
	results := make([]Result, len(charges))
	// A waiter's take that was cut short might have been charged.
	messages, err := call(ctx, c, ask, terms.ticket != nil)
	switch {
	case errors.Is(err, ErrStore):
		c.onError(err)
		results = c.policy.answer(charges, orEmpty(terms.tier), !terms.checks, err)
	case err != nil:
		return MultiResult{}, err
	case len(messages) != len(charges):
		return MultiResult{}, fmt.Errorf("ratelimit: %s gave %d results for %d charges", c.address, len(messages), len(charges))
	default:
		for i, message := range messages {
			c.policy.hear(charges[i].limiter, orEmpty(terms.tier), message)
			results[i] = resultOf(message)
		}
	}
	return multiResultOf(charges, results), nil
}

func resultIn(reply interface{ GetResult() *pb.Result }, err error) ([]*pb.Result, error) {
	if reply.GetResult() == nil {
		return nil, err
	}
	return []*pb.Result{reply.GetResult()}, err
}

func only(group MultiResult, err error) (Result, error) {
	if len(group.Results) == 0 {
		return Result{}, err
	}
	return group.Results[0], err
}
