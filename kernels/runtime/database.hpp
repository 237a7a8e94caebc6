// A file that never changes, read with the system's SQLite. Threads can share it.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace hipfind {

class Database {
public:
    // One row's values by their columns' names, as SQLite spells them. NULLs are left out.
    struct Row {
        std::map<std::string, std::string> texts;
        std::map<std::string, double> numbers;

        const std::string& text(const char* column) const;
        double number(const char* column, double otherwise = 0) const;
    };

    explicit Database(const std::string& path);
    ~Database();

    // Damage fails with HIPFIND_BAD_DATA.
    std::vector<Row> query(const char* sql, const std::vector<std::string>& parameters = {}) const;

private:
    struct Sqlite;
    const std::unique_ptr<Sqlite> sqlite_;
};

}  // namespace hipfind
