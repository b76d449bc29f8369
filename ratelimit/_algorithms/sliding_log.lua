-- The twin of sliding_log.py. The log is a Redis list, which this step changes in place. Its state is
-- entry 0, which starts with a summary so that most calls need read no other: the number of entries,
-- the times of the oldest and the newest, and the newest total.
local WRAP = 2 ^ 52
local HEAD, LOG_EXPIRY = '>i8i8i8i8i8i8', 33

local function entry(key, index)
  local packed = redis.call('LINDEX', key, index)
  local time, total = unpack_state('>i8i8', packed, #packed - 15)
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

local function first_reaching(key, size, after, base, units)
  if units == 0 then return after end
  return search(after, size, function(index) return (select(2, entry(key, index)) - base) % WRAP >= units end)
end

local function refund(key, size, n, at)
  local before, last = at == LATEST and 0 or last_until(key, size, at - 1), last_until(key, size, at)
  local _, base = entry(key, before)
  local held = (select(2, entry(key, last)) - base) % WRAP
  n = min(n, held)
  if n > 0 then
    local cut = first_reaching(key, size, before, base, held - n)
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

function steps.sl(rule, state, now, n, mode, at, key)
  local capacity, period = rule.capacity, rule.period
  local size, oldest, newest, total, expires, base = 0, 0, 0, 0, 0, 0
  if state then size, oldest, newest, total, expires, base = unpack_state(HEAD, state) end
  local fresh, gone = now >= expires, 0
  if fresh then size, newest, total, expires, base = 0, 0, 0, now, 0 end
  local stamp = max(now, newest)
  if size > 0 and oldest <= stamp - period then
    gone = last_until(key, size, stamp - period)
    base = select(2, entry(key, gone))
  end
  local used = (total - base) % WRAP

  local changed = mode > TAKE or mode == TAKE and used + n <= capacity
  if changed then
    if fresh then
      if state then redis.call('UNLINK', key) end
      redis.call('RPUSH', key, pack(HEAD, 0, 0, 0, 0, 0, 0))
    elseif gone > 0 then
      redis.call('LTRIM', key, gone, '-1')
      size = size - gone
    end
    local same_oldest = size > 0 and gone == 0
    if mode == TAKE or mode == FORCE then
      n = min(n, rule.ceiling - used)
      if n > 0 then
        used, size, newest, total = used + n, size + 1, stamp, (total + n) % WRAP
        redis.call('RPUSH', key, pack('>i8i8', newest, total))
      end
    else
      redis.call('LSET', key, '0', pack(HEAD, 0, 0, 0, 0, 0, base))
      used = used - refund(key, size, n, at)
      size, same_oldest = redis.call('LLEN', key) - 1, false
      newest, total = entry(key, '-1')
    end
    if not same_oldest then oldest = size > 1 and entry(key, '1') or newest end
    expires = used > 0 and newest + period or now
    n, gone = 0, 0
  end

  state = changed and pack(HEAD, size, oldest, newest, total, expires, base)
  local left = capacity - used
  if n <= left then return true, left, 0, 0, state, expires end
  local fits = min(entry(key, first_reaching(key, size, gone, base, n - left)) + period, expires)
  return false, left, fits - now, fits, state, expires
end
