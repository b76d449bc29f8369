-- The twin of sliding_counter.py.
function steps.sc(rule, state, now, n, mode, at)
  local capacity, period = rule.capacity, rule.period
  local expires, last, since, current, previous = 0, 0, 0, 0, 0
  if state then expires, last, since, current, previous = unpack_state('>i8i8i8i8i8', state) end
  local stamp = max(now, last)
  local start = stamp - fmod(stamp, period)
  local ends = start + period
  if now >= expires or last < start - period then
    since, current, previous = now, 0, 0
  elseif last < start then
    current, previous = 0, current
  end

  local changed = false
  if mode ~= TAKE and mode ~= LOOK then
    if mode == FORCE then
      current = min(current + n, rule.ceiling)
    elseif at >= max(since, start) then
      current = max(current - n, 0)
    elseif at >= max(since, start - period) then
      previous = max(previous - n, 0)
    end
    n, changed = 0, true
  end
  local left = capacity - current - muldiv_up(previous, ends - stamp, period, 0)
  if mode == TAKE and n <= left then current, left, n, changed = current + n, left - n, 0, true end

  state = nil
  if changed then
    expires = current > 0 and ends + period or previous > 0 and ends or stamp
    state = pack('>i8i8i8i8i8', expires, stamp, since, current, previous)
  end
  if n <= left then return true, left, 0, ends, state, expires end
  local room, fits = capacity - n
  if current <= room then
    fits = ends - muldiv(room - current, period, previous)
  else
    fits = ends + period - muldiv(room, period, current)
  end
  return false, left, min(fits, expires) - now, ends, state, expires
end
