// A list of operations, and the threads that run it.
//
// A step's tasks are numbered through all its operations. A thread waits until every task of the
// earlier operations is done, and only then takes the next number. Nothing waits for a thread that
// holds no task, so one that wakes late or loses its core while it waits costs little. Between steps
// the threads sleep, and leave the cores to the other processes.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "operation.h"

class Program {
  public:
    explicit Program(Index threads) {
        for (Index i = 1; i < threads; i++) helpers.emplace_back([this] { help(); });
    }

    ~Program() {
        announce([&] { closing = true; });
        for (auto& helper : helpers) helper.join();
    }

    void append(Operation* operation) { operations.emplace_back(operation); }

    Index size() const { return operations.size(); }

    // Runs the operations from `begin` to `end`. Ranks exchange their sums between two such runs.
    void run(const Step& step, Index begin, Index end) { run(step, operations.data() + begin, end - begin); }

    // Lends the threads to operations that need not be its own.
    void run(const Step& step, const std::unique_ptr<Operation>* first, Index count) {
        running = first;
        first_tasks.assign(1, 0);
        for (Index index = 0; index < count; index++)
            first_tasks.push_back(first_tasks.back() + running[index]->plan(step, helpers.size() + 1));
        taken = done = 0;
        if (first_tasks.back() > 1) announce([&] { current = &step, steps++; });
        work(step);
        wait_until([&] { return done == first_tasks.back(); });
        {
            std::lock_guard<std::mutex> lock(mutex);
            current = nullptr;
        }
        wait_until([&] { return helping == 0; });
    }

  private:
    std::vector<std::unique_ptr<Operation>> operations;
    const std::unique_ptr<Operation>* running = nullptr;
    std::vector<Index> first_tasks;
    std::vector<std::thread> helpers;

    std::mutex mutex;  // guards the next four
    std::condition_variable changed;
    const Step* current = nullptr;
    Index steps = 0;
    bool closing = false;

    alignas(64) std::atomic<Index> taken{0};
    alignas(64) std::atomic<Index> done{0};
    alignas(64) std::atomic<Index> helping{0};

    void work(const Step& step) {
        size_t index = 0;
        for (Index task; (task = taken) < first_tasks.back();) {
            while (task >= first_tasks[index + 1]) index++;
            wait_until([&] { return done >= first_tasks[index]; });
            if (!taken.compare_exchange_strong(task, task + 1)) continue;
            running[index]->run(step, task - first_tasks[index]);
            done++;
        }
    }

    void help() {
        for (Index seen = 0;;) {
            std::unique_lock<std::mutex> lock(mutex);
            changed.wait(lock, [&] { return closing || (current && steps != seen); });
            if (closing) return;
            const Step& step = *current;
            seen = steps;
            helping++;
            lock.unlock();
            work(step);
            helping--;
        }
    }

    template <class Change>
    void announce(Change change) {
        {
            std::lock_guard<std::mutex> lock(mutex);
            change();
        }
        changed.notify_all();
    }

    // A long wait means that the awaited thread has lost its core, so offer it this one.
    template <class Condition>
    static void wait_until(Condition condition) {
        for (int tries = 0; !condition(); tries++) {
            if (tries > 3000)
                std::this_thread::sleep_for(std::chrono::microseconds(50));
            else if (tries > 1000)
                std::this_thread::yield();
#if defined(__x86_64__)
            else
                __builtin_ia32_pause();
#endif
        }
    }
};
