-- The twin of fixed_window.py.
function steps.fw(rule, state, now, n, mode, at)
  local capacity = rule.capacity
  local expires, last, since, used = 0, 0, 0, 0
  if state then expires, last, since, used = unpack_state('>i8i8i8i8', state) end
  local stamp = max(now, last)
  local start = stamp - fmod(stamp, rule.period)
  local ends = start + rule.period
  if now >= expires or last < start then expires, since, used = ends, now, 0 end

  local changed = false
  if mode == TAKE then
    if used + n <= capacity then used, n, changed = used + n, 0, true end
  elseif mode ~= LOOK then
    if mode == FORCE then
      used = min(used + n, rule.ceiling)
    elseif at >= since then
      used = max(used - n, 0)
    end
    n, changed = 0, true
  end

  state = nil
  if changed then
    expires = used > 0 and ends or stamp
    state = pack('>i8i8i8i8', expires, stamp, since, used)
  end
  local left = capacity - used
  if n <= left then return true, left, 0, ends, state, expires end
  ends = min(ends, expires)
  return false, left, ends - now, ends, state, expires
end
