package ratelimit

import (
	"sync"
	"time"
)

// line is this client's waiters on one limiter and key. It holds nobody back before a real denial.
type line struct {
	waiters int
	next    time.Time // When one may next go on a degraded admission.
	perUnit float64   // In nanoseconds.
}

// pacer keeps waiters to their limit's rate while nobody keeps the real count.
type pacer struct {
	mutex sync.Mutex
	lines map[name]*line
}

// join counts a waiter in with 1, and out with -1.
func (p *pacer) join(charges []Charge, change int) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for _, charge := range charges {
		key := charge.name()
		if p.lines[key] == nil {
			p.lines[key] = &line{}
		}
		if p.lines[key].waiters += change; p.lines[key].waiters == 0 {
			delete(p.lines, key)
		}
	}
}

// hear takes note of an answer that is not degraded.
func (p *pacer) hear(charges []Charge, group MultiResult) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for i, result := range group.Results {
		line := p.lines[charges[i].name()]
		line.next = time.Now().Add(result.RetryAfter)
		if group.Allowed {
			line.pass(charges[i].n)
		} else {
			line.perUnit = float64(result.refillTime) / float64(max(1, result.Limit))
		}
	}
}

// claim takes the next turn and gives 0, or else gives the time until that turn.
func (p *pacer) claim(charges []Charge) (pause time.Duration) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for _, charge := range charges {
		pause = max(pause, time.Until(p.lines[charge.name()].next))
	}
	if pause == 0 {
		for _, charge := range charges {
			p.lines[charge.name()].pass(charge.n)
		}
	}
	return pause
}

func (l *line) pass(n int64) {
	l.next = time.Now().Add(max(0, time.Until(l.next)) + time.Duration(float64(n)*l.perUnit))
}
