-- The twin of concurrency.py.
function steps.cc(rule, state, now, n, mode, at)
  local others, own, left, first, last = {}, 0, rule.capacity, LATEST, now
  for from = 9, #(state or ''), 16 do
    local ends, units = unpack_state('>i8i8', state, from)
    if ends > now then
      left = left - units
      if ends == at then
        own = units
      else
        others[#others + 1], first, last = state:sub(from, from + 15), min(first, ends), max(last, ends)
      end
    end
  end

  local changed = not ASKS[mode] or mode == TAKE and n <= left
  if changed then
    local change = GIVES_BACK[mode] and -min(n, own) or n
    own, left, n = own + change, left - change, 0
  end
  if own > 0 then others[#others + 1], first, last = pack('>i8i8', at, own), min(first, at), max(last, at) end

  state = changed and pack('>i8', last) .. table.concat(others)
  if n <= left then return true, left, 0, 0, state, last end
  return false, left, min(first - now, 50000), 0, state, last
end
