-- The lines of waiters. The twin of _stores/memory/lines.py, which explains them.
-- A line is its expiry, and then for each ticket its id, rank, arrival, expiry, capacity and units.
local function take_turn(ticket, charges, first_key)
  local LONGEST_SLEEP, SHORTEST_SLEEP, ASK_AGAIN, GRACE, MAX_TICKETS = 900000, 1000, 50000, 600000, 256
  local ENTRY, ENTRY_SIZE, MAX_USED = '>c8i8i8i8i8i8', 48, 1e15
  local rank, arrival, sleep, stays, lines = -ticket.priority, now - ticket.waited, 0, not ticket.leaves, {}

  local function read(key, rule)
    local line, state = { key = key, rule = rule, others = {}, n = 0, own_wait = 0 }, states[key] or ''
    for from = 9, #state, ENTRY_SIZE do
      local entry = { packed = state:sub(from, from + ENTRY_SIZE - 1) }
      entry.id, entry.rank, entry.arrival, entry.expires, entry.capacity, entry.n = unpack_state(ENTRY, state, from)
      if entry.expires > now and entry.id ~= ticket.id then
        line.others[#line.others + 1] = entry
      elseif entry.expires > now and entry.rank == rank then
        line.place, arrival = #line.others, entry.arrival
      end
    end
    return line
  end

  local function place_in(line)
    if not line.place then
      line.place = 0
      for index, other in ipairs(line.others) do
        if other.rank < rank or other.rank == rank and other.arrival <= arrival then line.place = index end
      end
    end
    return line.place
  end

  local function until_turn(line, key, at)
    local rule, set_aside, first_expiry = line.rule, 0, LATEST
    for index = 1, place_in(line) do
      local other = line.others[index]
      if other.n > 0 and other.capacity == rule.capacity then
        set_aside, first_expiry = min(set_aside + other.n, MAX_USED), min(first_expiry, other.expires - now)
      end
    end
    if set_aside == 0 then return 0 end
    local wanted = line.n + set_aside
    local allowed, verdict = apply(rule, key, min(wanted, rule.capacity), LOOK, at)
    if allowed and wanted <= rule.capacity then return 0 end
    if rule.is_concurrency then return ASK_AGAIN end
    local estimate = select(4, unpack_state(VERDICT, verdict)) + muldiv(max(wanted - rule.capacity, 0), rule.period, rule.count)
    return max(min(estimate, first_expiry, LONGEST_SLEEP), SHORTEST_SLEEP)
  end

  local function look(rule, key, n, mode, at)
    local line, allowed, verdict = lines[key], apply(rule, key, n, mode, at)
    local code, capacity, left, wait, reset = unpack_state(VERDICT, verdict)
    line.n, line.own_wait = n, wait
    if code == NEVER then
      stays = false
    elseif wait <= LONGEST_SLEEP then
      local turn = until_turn(line, key, at)
      if turn > 0 then allowed, wait, verdict = false, turn, pack(VERDICT, QUEUE, capacity, left, turn, reset) end
    end
    sleep = max(sleep, wait)
    return allowed, verdict
  end

  local function held(line)
    local elsewhere = 0
    for _, other in pairs(lines) do
      if other ~= line then elsewhere = max(elsewhere, other.own_wait) end
    end
    local refill = muldiv(line.rule.capacity, line.rule.period, line.rule.count)
    return elsewhere <= max(refill, LONGEST_SLEEP) and line.n or 0
  end

  for index, charge in ipairs(charges) do
    if charge.vote == REQUIRED then
      lines[charge.key], charge.look = lines[charge.key] or read(KEYS[first_key + index - 1], charge.rule), look
    end
  end

  return function()
    local expires = now + min(sleep, LONGEST_SLEEP) + GRACE
    for _, line in pairs(lines) do
      if stays and sleep > 0 then
        local own = pack(ENTRY, ticket.id, rank, arrival, expires, line.rule.capacity, held(line))
        table.insert(line.others, place_in(line) + 1, { packed = own, expires = expires })
      end
      local packed, last = {}, 0
      for index = 1, min(#line.others, MAX_TICKETS) do
        packed[index], last = line.others[index].packed, max(last, line.others[index].expires)
      end
      if last > 0 or states[line.key] then keep(line.key, pack('>i8', last) .. table.concat(packed), last) end
    end
  end
end
