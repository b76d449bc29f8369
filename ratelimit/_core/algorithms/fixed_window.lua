-- The twin of fixed_window.py.

-- Lua has no time zones, so a calendar comes as the boundaries near the caller's own time.
local function calendar_window(boundaries, time)
  for index = 2, #boundaries do
    if boundaries[index - 1] <= time and time < boundaries[index] then return boundaries[index - 1], boundaries[index] end
  end
end

function steps.fw(rule, state, now, n, mode, at)
  local capacity = rule.capacity
  local expires, last, since, used = 0, 0, 0, 0
  if state then expires, last, since, used = unpack_state('>i8i8i8i8', state) end
  local stamp = max(now, last)
  local start = stamp - fmod(stamp, rule.period)
  local ends = start + rule.period
  if rule.boundaries then
    start, ends = calendar_window(rule.boundaries, stamp)
    if not start and now < last then start, ends = last, expires end
    if not start then error('the clocks of Redis and of its caller are a whole window apart', 0) end
  end
  if now >= expires or last < start then expires, since, used = ends, at > 0 and now or 0, 0 end

  if (mode == TAKE or mode == FORCE and n > 0) and used + n <= capacity then
    return true, capacity - used - n, 0, ends, pack('>i8i8i8i8', ends, stamp, since, used + n), ends
  end
  state = nil
  if mode ~= TAKE and mode ~= LOOK then
    if mode == FORCE then
      used = min(used + n, rule.ceiling)
    elseif at >= since then
      used = min(max(used - n, 0), max(rule.ceiling, used))
    end
    n, expires = 0, used > 0 and ends or stamp
    state = pack('>i8i8i8i8', expires, stamp, since, used)
  end

  local left = capacity - used
  if n <= left then return true, left, 0, ends, state, expires end
  ends = min(ends, expires)
  return false, left, ends - now, ends, state, expires
end
