package ratelimit

import (
	"slices"
	"time"

	pb "ratelimit-grpc/clients/go/ratelimit/v1"
)

const failClosedRetryAfter = time.Second

// Result is the decision on one charge.
type Result struct {
	// Allowed says whether the units were admitted or, for a check, would be.
	Allowed bool
	// Limit is the most units that one call can be given. It is 0 when the
	// client's policy answered.
	Limit int64
	// Remaining is what is left: after the charge on an allowed take, and
	// otherwise untouched.
	Remaining int64
	// RetryAfter is how long until the same call fits. It is 0 when the call
	// was allowed, and when waiting cannot help.
	RetryAfter time.Duration
	// ResetAt is when the window resets, or zero if there is no such time.
	ResetAt time.Time
	// Degraded says that a failure policy answered, the client's or the server's.
	Degraded bool

	// refusal is the ErrStore behind a denial by a policy that fails closed.
	refusal error
}

// MultiResult is the decision on a group of charges.
type MultiResult struct {
	// Allowed says whether every charge was admitted. Otherwise none was.
	Allowed bool
	// RetryAfter is how long until all of them fit. It is 0 when they were
	// allowed, and when one of them never can be.
	RetryAfter time.Duration
	// Degraded says that a failure policy answered for one or more of them.
	Degraded bool
	// Results has one result for each charge, in order. On a denial each is
	// that limit's own verdict, uncharged.
	Results []Result
	// DeniedBy names the limiters that refused, in order and once each.
	DeniedBy []string
}

func resultOf(message *pb.Result) Result {
	result := Result{
		Allowed:    message.GetAllowed(),
		Limit:      message.GetLimit(),
		Remaining:  message.GetRemaining(),
		RetryAfter: message.GetRetryAfter().AsDuration(),
		Degraded:   message.GetDegraded(),
	}
	if resetAt := message.GetResetAt(); resetAt != nil {
		result.ResetAt = resetAt.AsTime()
	}
	if message.GetFailedClosed() {
		result.refusal = errorf(ErrStore, "the server could not ask its store")
	}
	return result
}

// blindResult is the answer of the client's policy, which knows nothing of what is left.
func blindResult(charge Charge, failClosed bool, cause error) Result {
	switch {
	case charge.n <= 0:
		return Result{}
	case failClosed:
		return Result{RetryAfter: failClosedRetryAfter, Degraded: true, refusal: cause}
	}
	return Result{Allowed: true, Degraded: true}
}

func multiResultOf(charges []Charge, results []Result) MultiResult {
	group := MultiResult{Results: results}
	hopeless := false
	for i, result := range results {
		group.Degraded = group.Degraded || result.Degraded
		if result.Allowed {
			continue
		}
		hopeless = hopeless || result.RetryAfter == 0
		group.RetryAfter = max(group.RetryAfter, result.RetryAfter)
		if name := charges[i].limiter; !slices.Contains(group.DeniedBy, name) {
			group.DeniedBy = append(group.DeniedBy, name)
		}
	}
	if hopeless {
		group.RetryAfter = 0
	}
	group.Allowed = len(group.DeniedBy) == 0
	return group
}
