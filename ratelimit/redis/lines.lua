-- The lines of waiters. The twin of _stores/memory/lines.py, which explains them.
-- A line is its expiry and when it last moved. Then each entry has an id, rank, arrival, expiry, capacity,
-- units, and whether it is a run.
local function take_turn(ticket, charges, first_key)
  local LONGEST_SLEEP, SHORTEST_SLEEP, SLEEP_PER_ROUND, ASK_AGAIN, GRACE = 900000, 1000, 10000, 50000, 600000
  local HEAD, HEAD_SIZE, ENTRY, ENTRY_SIZE, MAX_TICKETS, MAX_USED = '>i8i8', 16, '>c8i8i8i8i8i8B', 49, 256, 1e15
  local rank, arrival, sleep, stays, lines = -ticket.priority, now - ticket.waited, 0, not ticket.leaves, {}

  local function read(key, rule)
    local line, state = { key = key, rule = rule, others = {}, n = 0, delay = 0 }, states[key] or pack(HEAD, 0, 0)
    local expires, moved = unpack_state(HEAD, state)
    line.moved = expires > now and moved or now
    for from = HEAD_SIZE + 1, #state, ENTRY_SIZE do
      local entry = { packed = state:sub(from, from + ENTRY_SIZE - 1) }
      entry.id, entry.rank, entry.arrival, entry.expires, entry.capacity, entry.n, entry.is_run =
        unpack_state(ENTRY, state, from)
      entry.is_run = entry.is_run == 1
      if entry.expires > now and entry.id ~= (entry.is_run and ticket.local_line or ticket.id) then
        line.others[#line.others + 1] = entry
      elseif entry.expires > now and entry.rank == rank and not entry.is_run then
        line.place, arrival = #line.others, entry.arrival
      end
    end
    return line
  end

  local function count_ahead(line, its_rank, its_arrival)
    for index, other in ipairs(line.others) do
      if other.rank > its_rank or other.rank == its_rank and other.arrival > its_arrival then return index - 1 end
    end
    return #line.others
  end

  local function place_in(line)
    line.place = line.place or count_ahead(line, rank, arrival)
    return line.place
  end

  -- Also returns the units wanted, and how soon the first of those ahead expires.
  local function until_room(line, key, at, with_runs)
    local rule, wanted, first_expiry = line.rule, line.n, LATEST
    for index = 1, place_in(line) do
      local other = line.others[index]
      if other.n > 0 and other.capacity == rule.capacity and (with_runs or not other.is_run) then
        wanted, first_expiry = min(wanted + other.n, line.n + MAX_USED), min(first_expiry, other.expires - now)
      end
    end
    local wait = line.delay
    if wanted > line.n then
      local _, verdict = apply(rule, key, min(wanted, rule.capacity), LOOK, at)
      wait = select(4, unpack_state(VERDICT, verdict))
    end
    if wanted > rule.capacity then
      wait = max(wait, math.abs(first_expiry - GRACE), 1) + muldiv(wanted - rule.capacity, rule.period, rule.count)
    end
    return wait, wanted, first_expiry
  end

  local function until_slot(line, wanted)
    local still, rounds = max(now - line.moved, 0), math.floor((wanted - 1) / line.rule.capacity)
    return rounds > 0 and LATEST or still, min(SHORTEST_SLEEP + math.floor(still / 8) + rounds * SLEEP_PER_ROUND, ASK_AGAIN)
  end

  local function look(rule, key, n, mode, at)
    local line, allowed, verdict = lines[key], apply(rule, key, n, mode, at)
    local code, capacity, left, wait, reset = unpack_state(VERDICT, verdict)
    line.n, line.delay = n, wait
    if code == NEVER then
      stays = false
    else
      local delay, wanted, first_expiry = until_room(line, key, at, true)
      local for_slot, turn = rule.is_concurrency and code ~= BLOCKED, nil
      if delay > 0 and for_slot then
        line.delay, turn = until_slot(line, wanted)
      elseif delay > 0 and wanted > n then
        line.delay, turn = delay, min(delay, until_room(line, key, at, false) + ASK_AGAIN, first_expiry, LONGEST_SLEEP)
      end
      if turn and wait <= LONGEST_SLEEP then
        allowed, wait = false, max(turn, SHORTEST_SLEEP)
        verdict = pack(VERDICT, wanted > n and QUEUE or code, capacity, left, wait, reset)
      end
    end
    sleep = max(sleep, wait)
    return allowed, verdict
  end

  local function held(line)
    local elsewhere = 0
    for _, other in pairs(lines) do
      if other ~= line then elsewhere = max(elsewhere, other.delay) end
    end
    local refill = muldiv(line.rule.capacity, line.rule.period, max(line.rule.count, 1))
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
      local capacity, n = line.rule.capacity, held(line)
      local function insert(place, id, its_rank, its_arrival, units, is_run)
        local packed = pack(ENTRY, id, its_rank, its_arrival, expires, capacity, units, is_run)
        table.insert(line.others, place + 1, { packed = packed, rank = its_rank, arrival = its_arrival, expires = expires })
      end
      if stays and sleep > 0 then insert(place_in(line), ticket.id, rank, arrival, n, 0) else line.moved = now end
      for _, run in ipairs(stays and n > 0 and ticket.followers or {}) do
        local its_rank, its_arrival = -run.priority, arrival + ticket.waited - run.waited
        if its_rank < rank or its_rank == rank and its_arrival < arrival then its_rank, its_arrival = rank, arrival end
        insert(count_ahead(line, its_rank, its_arrival), ticket.local_line, its_rank, its_arrival, min(run.size * n, capacity), 1)
      end
      local packed, last = {}, 0
      for index = 1, min(#line.others, MAX_TICKETS) do
        packed[index], last = line.others[index].packed, max(last, line.others[index].expires)
      end
      if last > 0 or states[line.key] then keep(line.key, pack(HEAD, last, line.moved) .. table.concat(packed), last) end
    end
  end
end
