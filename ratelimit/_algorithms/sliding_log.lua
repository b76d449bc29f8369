-- The twin of sliding_log.py. The log is a Redis list, so this step gets the key in place of a state,
-- and returns `true` in place of a new one.
local WRAP = 2 ^ 52

local function entry(key, index)
  local time, total = unpack_state('>i8i8', redis.call('LINDEX', key, index))
  return time, total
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

local function last_until(key, size, time)
  return search(0, size, function(index) return entry(key, index) > time end) - 1
end

local function first_reaching(key, size, after, units)
  if units == 0 then return after end
  local _, base = entry(key, after)
  return search(after, size, function(index) return (select(2, entry(key, index)) - base) % WRAP >= units end)
end

local function refund(key, size, n, at)
  local before, last = at == LATEST and 0 or last_until(key, size, at - 1), last_until(key, size, at)
  local _, base = entry(key, before)
  local held = (select(2, entry(key, last)) - base) % WRAP
  n = min(n, held)
  if n > 0 then
    local cut = first_reaching(key, size, before, held - n)
    local later = redis.call('LRANGE', key, last + 1, -1)
    redis.call('LSET', key, cut, pack('>i8i8', (entry(key, cut)), (base + held - n) % WRAP))
    redis.call('LTRIM', key, 0, cut)
    for index, packed in ipairs(later) do
      local time, total = unpack_state('>i8i8', packed)
      later[index] = pack('>i8i8', time, (total - n) % WRAP)
    end
    for from = 1, #later, 1000 do redis.call('RPUSH', key, unpack(later, from, min(from + 999, #later))) end
  end
  return n
end

function steps.sl(rule, key, now, n, mode, at)
  local capacity, period = rule.capacity, rule.period
  local size = redis.call('LLEN', key) - 1
  local stamp, expires, gone, base, total = now, now, 0, 0, 0
  if size > 0 then expires, base = entry(key, 0) end
  local fresh = now >= expires
  if fresh then
    expires, base = now, 0
  else
    stamp, total = entry(key, -1)
    stamp = max(stamp, now)
    gone = last_until(key, size, stamp - period)
    if gone > 0 then base = select(2, entry(key, gone)) end
  end
  local used = (total - base) % WRAP

  local changed = mode > TAKE or mode == TAKE and used + n <= capacity
  if changed then
    if fresh then
      if size >= 0 then redis.call('UNLINK', key) end
      size = redis.call('RPUSH', key, pack('>i8i8', now, 0)) - 1
    elseif gone > 0 then
      redis.call('LTRIM', key, gone, -1)
      size = size - gone
    end
    local newest
    if mode == TAKE or mode == FORCE then
      n = min(n, rule.ceiling - used)
      if n > 0 then
        size, newest = redis.call('RPUSH', key, pack('>i8i8', stamp, (total + n) % WRAP)) - 1, stamp
      end
      used = used + n
    else
      used = used - refund(key, size, n, at)
      size = redis.call('LLEN', key) - 1
    end
    expires = used > 0 and (newest or entry(key, -1)) + period or now
    redis.call('LSET', key, 0, pack('>i8i8', expires, base))
    n, gone = 0, 0
  end

  local left = capacity - used
  if n <= left then return true, left, 0, 0, changed, expires end
  local fits = min(entry(key, first_reaching(key, size, gone, n - left)) + period, expires)
  return false, left, fits - now, fits, changed, expires
end
