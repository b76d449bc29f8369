-- The twin of sliding_log.py. The log is a Redis list, which this step changes in place. Its state is
-- item 0, a summary that spares most calls from reading any other: the number of entries, the times of the
-- oldest and the newest, the newest total, the expiry, and the total before the oldest.
--
-- Lifts follow the summary, and lie between two copies of an entry. Only those that carry the summary's mark
-- count, because a stored log may hold lifts of an earlier summary.
local LOG_EXPIRY = 33

-- Redis makes a script's functions anew at each call. This spares other algorithms the cost of these.
local function sliding_log_step()
  local WRAP = 2 ^ 52
  local HEAD, LIFTS = '>i8i8i8i8i8i8', '>c16i8i8i8'

  -- Returns the entry's time, its total without lifts, and its own lift.
  local function entry(log, index)
    local packed = redis.call('LINDEX', log.key, index)
    local time, total = unpack_state('>i8i8', packed)
    return time, total, #packed > 16 and packed:sub(17, 32) == log.mark and unpack_state('>i8', packed, 33) or 0
  end

  local function set_entry(log, index, time, total, lift)
    local packed = pack('>i8i8', time, total % WRAP)
    if lift % WRAP > 0 then packed = packed .. log.mark .. pack('>i8', lift % WRAP) .. packed end
    redis.call('LSET', log.key, index, packed)
  end

  local function span_of(log, index)
    local span = 1
    while (log.dropped + index) % (2 * span) == 0 do span = 2 * span end
    return span
  end

  -- Returns the total with its lifts, and without them.
  local function total_of(log, index)
    if index == 0 then return (log.base + log.base_lift) % WRAP, log.base end
    local _, plain, lifts = entry(log, index)
    while index <= log.last_lifted do
      index = index + span_of(log, index)
      if index <= log.last_lifted then lifts = (lifts + select(3, entry(log, index))) % WRAP end
    end
    return (plain + lifts) % WRAP, plain
  end

  local function lift(log, index, n)
    log.base_lift, log.last_lifted = (log.base_lift + n) % WRAP, max(log.last_lifted, index)
    while index > 0 do
      local time, total, own = entry(log, index)
      set_entry(log, index, time, total, own + n)
      index = index - span_of(log, index)
    end
  end

  -- The first index in (low, high] that passes, or high + 1. The answer is usually near the front,
  -- where a list is also quickest, so the stride doubles before it halves.
  local function search(low, high, passes)
    local stride = 1
    while low + stride <= high and not passes(low + stride) do low, stride = low + stride, stride * 2 end
    high = min(low + stride, high + 1)
    while high - low > 1 do
      local middle = math.floor((low + high) / 2)
      if passes(middle) then high = middle else low = middle end
    end
    return high
  end

  local function last_until(log, time)
    return search(0, log.size, function(index) return entry(log, index) > time end) - 1
  end

  local function first_reaching(log, after, base, units)
    if units == 0 then return after end
    return search(after, log.size, function(index) return (total_of(log, index) - base) % WRAP >= units end)
  end

  local function keep_oldest(log, units)
    local base = total_of(log, 0)
    local cut = first_reaching(log, 0, base, units)
    local excess, index = (total_of(log, cut) - base - units) % WRAP, cut
    while cut > 0 and index <= log.last_lifted do
      local span = span_of(log, index)
      lift(log, index - span, -select(3, entry(log, index)))
      index = index + span
    end
    redis.call('LTRIM', log.key, 0, cut)
    log.size, log.last_lifted = cut, min(log.last_lifted, cut - 1)
    if cut == 0 then
      log.base_lift = 0
    else
      local time, total = entry(log, cut)
      set_entry(log, cut, time, total - excess, 0)
    end
  end

  local function refund(log, used, n, at, grain)
    local before, last = 0, log.size
    if at ~= LATEST then
      before = last_until(log, at - 1)
      -- A stored log may have several entries at one time.
      last = max(last_until(log, at), min(before + 1, last_until(log, at - fmod(at, grain) + grain - 1)))
    end
    n = min(n, (total_of(log, last) - total_of(log, before)) % WRAP)
    if n > 0 and last == log.size then
      keep_oldest(log, used - n)
    else
      local owed = n
      while owed > 0 do
        local part = min(owed, (total_of(log, last) - total_of(log, last - 1)) % WRAP)
        if part > 0 then lift(log, last - 1, part) end
        owed, last = owed - part, last - 1
      end
    end
    return n
  end

  return function(rule, state, now, n, mode, at, key)
    local capacity, period, grain = rule.capacity, rule.period, max(rule.grain, 1)
    local log = { key = key, size = 0, base = 0, base_lift = 0, dropped = 0, last_lifted = 0 }
    local oldest, newest, total, expires = 0, 0, 0, 0
    if state then log.size, oldest, newest, total, expires, log.base = unpack_state(HEAD, state) end
    local fresh, gone = now >= expires, 0
    if fresh then
      log.size, log.base, newest, total, expires = 0, 0, 0, 0, now
    elseif #state > 48 then
      log.mark, log.base_lift, log.dropped, log.last_lifted = unpack_state(LIFTS, state, 49)
    end
    local stamp = max(now, newest)
    if log.size > 0 and oldest <= stamp - period then gone = last_until(log, stamp - period) end
    local base, plain_base = total_of(log, gone)
    local used = (total - base) % WRAP

    local changed = not ASKS[mode] or mode == TAKE and used + n <= capacity
    if changed then
      if fresh then
        if state then redis.call('UNLINK', key) end
        redis.call('RPUSH', key, pack(HEAD, 0, 0, 0, 0, 0, 0))
      elseif gone > 0 then
        redis.call('LTRIM', key, gone, '-1')
        log.size, log.dropped, log.last_lifted = log.size - gone, log.dropped + gone, log.last_lifted - gone
        log.base, log.base_lift = plain_base, (base - plain_base) % WRAP
      end
      local same_oldest = log.size > 0 and gone == 0
      if mode == TAKE or mode == FORCE then
        n = min(n, rule.ceiling - used)
        used, total = used + n, (total + n) % WRAP
        if n > 0 and log.size > 0 and stamp - fmod(stamp, grain) <= newest then
          newest = stamp
          set_entry(log, '-1', newest, total, 0)
        elseif n > 0 then
          log.size, newest = log.size + 1, stamp
          redis.call('RPUSH', key, pack('>i8i8', newest, total))
        end
      else
        log.mark = log.mark or pack('>i8i8', now, total)
        used, same_oldest = used - refund(log, used, n, at, grain), false
        if log.size > 0 then newest, total = entry(log, '-1') else total = log.base end
      end
      if not same_oldest then oldest = log.size > 1 and entry(log, '1') or newest end
      expires = used > 0 and newest + period or now
      n, gone, base = 0, 0, total_of(log, 0)
    end

    state = changed and pack(HEAD, log.size, oldest, newest, total, expires, log.base)
    if changed and (log.base_lift > 0 or log.last_lifted > 0) then
      state = state .. pack(LIFTS, log.mark, log.base_lift, log.dropped, log.last_lifted)
    end
    local left = capacity - used
    if n <= left then return true, left, 0, 0, state, expires end
    local fits = min(entry(log, first_reaching(log, gone, base, n - left)) + period, expires)
    return false, left, fits - now, fits, state, expires
  end
end
